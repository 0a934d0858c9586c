"""Gathers the site's pages in build/manual: docs/, the README, the notebook, and a reference made from the code."""

import dataclasses
import inspect
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import covey
from covey.algos import ALGORITHMS, ALIASES
from covey.cli import training_flags
from covey.cli.list import option_rows
from covey.cli.main import COMMANDS, Parser, module_for
from covey.scenarios import BUILT_IN, FAMILIES
from covey.sim.limits import limits_of
from covey.sim.settings import TeamSettings, WorldSettings
from covey.util import options

ROOT = Path(__file__).parents[1]
NOTEBOOK = ROOT / "examples" / "quickstart.ipynb"
# What is promised, but is not exported by name.
RETURNED = {"envs": ["covey.policy.inspection.Inspection"], "methods": ["covey.algos.base.Networks"]}
BUILT_BY_USERS = ("covey.nn.", "covey.connectors.", "covey.Phase", "covey.Polygon")
TITLES = {
    "functions": "Functions",
    "envs": "Envs, policies and results",
    "simulator": "Scenarios, worlds and robots",
    "methods": "Methods, networks and connectors",
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]], code: int) -> str:
    """The first `code` columns are set as code, and the others as plain text."""

    def cell(index: int, text: str) -> str:
        return f"`{text}`" if index < code and text else re.sub(r"([\\|*_\[\]])", r"\\\1", text).replace("<", "&lt;")

    lines = [header, ["---"] * len(header), *([cell(*each) for each in enumerate(row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def options_of(kind: object) -> str:
    rows = option_rows(kind)
    return table(["Option", "Default", "Meaning"], rows, code=2) if rows else ""


def public() -> Iterator[tuple[str, object]]:
    for module in (covey, covey.dynamics, covey.nn, covey.connectors):
        for name in module.__all__:
            thing = getattr(module, name)
            exported_twice = module is not covey and name in covey.__all__
            if not (inspect.ismodule(thing) or exported_twice or thing in ALGORITHMS.values()):
                yield f"{module.__name__}.{name}", thing


def page_for(name: str, thing: object) -> str:
    package = thing.__module__.split(".")[1]
    if package == "sim" or name in ("covey.Canvas", "covey.option"):
        return "simulator"
    if package in ("algos", "nn", "data", "connectors") or name.startswith("covey.connectors."):
        return "methods"
    return "envs" if inspect.isclass(thing) else "functions"


def entry(name: str, thing: object) -> Iterator[str]:
    """mkdocstrings expands a line that starts with three colons. What it cannot read from the source is a table."""
    has_options = any("doc" in field.metadata for field in options.fields(thing).values())
    is_built_by_users = not has_options and name.startswith(BUILT_BY_USERS)
    settings = {"merge_init_into_class": is_built_by_users} | ({"members": False} if ".nn." in name else {})
    yield f"::: {name}\n    options: {json.dumps(settings)}"
    if has_options:
        yield options_of(thing)
    if thing is covey.Bodies:
        fields = {key: each for key, each in vars(thing).items() if hasattr(each, "__set_name__")}
        rows = [f"| `{key}` | {each.__doc__} |" for key, each in fields.items() if not isinstance(each, property)]
        yield "\n".join(["### Fields\n", "| Field | Holds |", "| --- | --- |", *rows])


def python_pages() -> dict[str, list[str]]:
    pages = {page: [f"# {title}"] for page, title in TITLES.items()}
    for name, thing in public():
        pages[page_for(name, thing)] += entry(name, thing)
    for page, names in RETURNED.items():
        pages[page] += [f"::: {name}\n    options: {{show_root_full_path: false}}" for name in names]
    pages["simulator"] += ["## Keywords of `configure`", options_of(WorldSettings)]
    pages["simulator"] += ["## Keywords of `add_bodies` and `add_agents`", options_of(TeamSettings)]
    return pages


def algorithms() -> Iterator[str]:
    yield "# Options of the algorithms"
    yield "Give them as `algo_args={...}`, as keywords of the class, or as flags: `lr_decay` is `--lr-decay`."
    yield "A [preset](../training.md#presets) replaces some of these defaults."
    for name, kind in ALGORITHMS.items():
        names = " or ".join(f'`"{each}"`' for each in [name, *(alias for alias in ALIASES if ALIASES[alias] is kind)])
        yield from (f"## covey.{kind.__name__}", f"By name: {names}.", inspect.getdoc(kind), options_of(kind))


def scenarios() -> Iterator[str]:
    yield "# Options of the built-in scenarios"
    yield "Give them as keywords of `covey.make`, as `env_args={...}`, or as `--env-args KEY=VALUE`."
    yield (
        "A value outside its range, or without what it needs, is refused as the env is made; so are more bodies than "
        "fit where they start. Observations are in metres, seconds and radians, with the origin in the middle of the "
        "arena. Bounds hold the centres of bodies. `max_steps=`, or a preset, changes the length of an episode."
    )
    for name, kind in sorted(BUILT_IN.items()):
        limits = table(["Limit", "By default"], limits_of(kind()), code=0)
        yield from (f"## {name}", f"![](../images/{name}.png)", inspect.getdoc(kind), limits, options_of(kind))
    for name, family in FAMILIES.items():
        yield from (f"## {name}/", f"![](../images/{name}.png)", f"{family.summary} [More](../games/{name}.md).")
        first = {type(scenario := family.find(task)): (task, scenario) for task in reversed(family.tasks)}
        for task, scenario in reversed(first.values()):
            yield from (f"### {name}/{task}", inspect.getdoc(scenario), options_of(scenario))


def commands() -> Iterator[str]:
    yield "# Command line"
    for name, summary in COMMANDS.items():
        module_for(name).configure(parser := Parser())
        yield from (f"## covey {name}", f"{summary[0].upper()}{summary[1:]}. {parser.epilog or ''}")
        yield table(["Argument", "Meaning"], parser.described(), code=1)
    yield "## Flags of the algorithms"
    yield "`train` and `tune` take these too. [Options of the algorithms](algorithms.md) has the defaults."
    yield table(["Flag", "Meaning", "Algorithms"], map(setting, training_flags.SETTINGS.values()), code=1)


def setting(field: dataclasses.Field) -> tuple[str, str, str]:
    users = {name: found for name, kind in ALGORITHMS.items() if (found := options.fields(kind).get(field.name))}
    meanings = "; or ".join(dict.fromkeys(each.metadata["doc"] for each in users.values()))
    flag = f"{training_flags.flag_of(field.name)} {training_flags.metavar_of(field)}"
    return flag, meanings, "all" if len(users) == len(ALGORITHMS) else ", ".join(users)


def notebook() -> Iterator[str]:
    for cell in json.loads(NOTEBOOK.read_bytes())["cells"]:
        text = "".join(cell["source"]).replace("../docs/", "")
        yield text if cell["cell_type"] == "markdown" else f"```python\n{text}\n```"
    yield f"[Download this notebook]({NOTEBOOK.name})."


def gather(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "docs", folder)
    shutil.copy(NOTEBOOK, folder)
    shutil.copy(ROOT / "LICENSE", folder / "LICENSE.txt")
    readme = (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](").replace("](LICENSE)", "](LICENSE.txt)")
    reference = python_pages() | {each.__name__: each() for each in (algorithms, scenarios, commands)}
    pages = {f"reference/{name}": parts for name, parts in reference.items()}
    pages |= {"index": [readme.replace("](examples/quickstart.ipynb)", "](quickstart.md)")], "quickstart": notebook()}
    pages["CONTRIBUTING"] = [(ROOT / "CONTRIBUTING.md").read_text("utf-8").replace("](docs/", "](")]
    gallery = (folder / "gallery.md").read_text("utf-8")  # In a clone, its link leads to the docstrings themselves.
    pages["gallery"] = [gallery.replace("](../src/covey/scenarios)", "](reference/scenarios.md)")]
    (folder / "reference").mkdir()
    for name, parts in pages.items():
        (folder / f"{name}.md").write_text("\n\n".join(parts) + "\n", "utf-8")


if __name__ == "__main__":
    gather(ROOT / "build" / "manual")

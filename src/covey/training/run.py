"""A run directory. It is only data, JSON and safetensors; docs/runs.md describes the format."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from covey.policy.config import FORMAT, RunConfig, differences, fingerprint
from covey.policy.mapping import PolicyMapping
from covey.policy.specs import WrongCodeError
from covey.training import migration, saved_paths
from covey.training.metrics import FILE as METRICS
from covey.training.metrics import Row, read_rows
from covey.util import files, nested, options, references, tensor_files
from covey.util.nested import Tensors
from covey.util.resources import require_readable
from covey.util.tensor_files import Stream

CELL = "cell.json"
"""What a sweep adds to each of its runs."""

_CONFIG = "config.json"
_LOCK = ".lock"
_KEPT_CHECKPOINTS = 2
_REPLAY = re.compile(r"workers/\d+/(replay|experience)/")
_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, AssertionError, OverflowError, RecursionError)


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or path == "":
            raise ValueError(f"a run is the path of a folder, got {path!r}")
        self.path = Path(path).expanduser()

    def config(self, code: Mapping[str, Any] | None = None) -> RunConfig:
        data = self._config_json()
        try:
            return RunConfig.from_json(migration.config(data), code or {})
        except WrongCodeError:
            raise
        except _DAMAGE as error:
            detail = f"it lacks {error}" if type(error) is KeyError else error
            raise ValueError(f"{self.path / _CONFIG} is damaged: {detail}") from None

    def config_to_build(self, code: Mapping[str, Any]) -> RunConfig:
        """`code` must have all of the user's own that the policy needs, and nothing that the run does not name."""
        config = self.config(code)
        wanted = [component.name for component in config.own_code()]
        for name in code.keys() - {*wanted, *migration.unrecorded_code(code, self._saved_format())}:
            raise options.unknown("name in code:", name, wanted)
        config.require_code()
        return config

    @property
    def begun(self) -> bool:
        return (self.path / _CONFIG).is_file()

    def checkpoints(self) -> list[Path]:
        """Oldest first. A copy under any other name is the user's own: it is neither read nor deleted."""
        return sorted((self.path / "checkpoints").glob(f"step-{'[0-9]' * 12}.safetensors"))

    def saved_steps(self) -> int | None:
        """How far the newest checkpoint got, if there is one."""
        return next((int(path.stem.removeprefix("step-")) for path in self.checkpoints()[-1:]), None)

    def config_to_resume(self) -> RunConfig | None:
        """None if the run has not begun. Sizes are taken from it, so it must be the one that was trained with."""
        config = self.config() if self.begun else None
        if config is not None and self.checkpoints():
            with self._newest() as (streams, *_):
                if not any(name.startswith("workers/") for name in streams):
                    raise ValueError(f"{self.path} has only a policy, and cannot resume. Start from it with init_from")
        return config

    def read_weights(self) -> Tensors:
        """The newest checkpoint in today's format, but for the workers' own state. Its replay is not even checked."""
        with self._newest() as (streams, _, version):
            for name, stream in streams.items():
                if name.startswith("workers/") and not _REPLAY.match(name):
                    stream.check()
            tensors = {name: stream.read() for name, stream in streams.items() if not name.startswith("workers/")}
        return migration.weights(tensors, version, self.config)

    def read_checkpoint(self) -> Tensors:
        """All of the newest one, in today's format."""
        with self.open_checkpoint() as (streams, _):
            return {name: stream.read() for name, stream in streams.items()}

    @contextlib.contextmanager
    def open_checkpoint(self) -> Iterator[tuple[dict[str, Stream], dict[str, str]]]:
        """The newest one in today's format, and the provenance that was saved with it."""
        with self._newest() as (streams, notes, version):
            yield migration.checkpoint(streams, version, self.config), json.loads(notes.get("provenance", "{}"))

    def rows(self) -> list[Row]:
        """Its metrics, in today's format."""
        return migration.rows(read_rows(self.path), self._saved_format(), self.config)

    def provenance(self) -> dict[str, str]:
        """The digests of the user's code that were saved with the newest checkpoint."""
        with self._newest() as (_, notes, _):
            return dict(json.loads(notes.get("provenance", "{}")))

    def write_checkpoint(self, steps: int, streams: Mapping[str, Stream], provenance: Mapping[str, str]) -> None:
        path = self.path / "checkpoints" / f"step-{steps:012d}.safetensors"
        path.parent.mkdir(exist_ok=True)
        notes = {"config": fingerprint(self._config_json()), "format": str(FORMAT)}
        tensor_files.write(path, streams, notes | {"provenance": json.dumps(provenance, sort_keys=True)})
        for old in [*self.checkpoints()[:-_KEPT_CHECKPOINTS], *path.parent.glob(f"step-*{files.PARTIAL}")]:
            with contextlib.suppress(PermissionError):  # On Windows, while it is being read. It goes next time.
                old.unlink()

    def write_policy(self, mapping: PolicyMapping, steps: int) -> None:
        """As a run that can be loaded, but not resumed."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.write_config(mapping.config)
        weights = nested.flatten({"policy": mapping.weights(), "training": mapping.critic_weights()})
        self.write_checkpoint(steps, {name: Stream.of(tensor) for name, tensor in weights.items()}, {})

    @contextlib.contextmanager
    def claim(self, config: RunConfig) -> Iterator[bool]:
        """Hold the directory for training with `config`. Yields whether there is a checkpoint to resume from."""
        self.require_own_folder()
        self.path.mkdir(parents=True, exist_ok=True)
        with files.locked(self.path / _LOCK, f"another process is training in {self.path}"):
            self.require_same(config)
            if not self.checkpoints() and (self.path / METRICS).exists() and (self.path / METRICS).stat().st_size:
                raise ValueError(f"{self.path} has lost its checkpoints. Delete the folder to start again")
            yield bool(self.checkpoints())

    def write_config(self, config: RunConfig) -> None:
        """Of a run that has begun, only what may change is replaced."""
        data = config.to_json()
        if self.begun:
            saved = self._config_json()
            data = saved | {key: data[key] for key in ("steps", "compiled") if data[key] != saved.get(key, False)}
            data |= migration.masks_gained(saved, config)
        else:
            with contextlib.suppress(ValueError, OSError):  # It is on another drive, or has been deleted.
                data["started_in"] = os.path.relpath(Path.cwd(), self.path.resolve())
        with files.replacing(self.path / _CONFIG) as partial:
            partial.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")

    def started_in(self) -> Path:
        """The folder to which the paths in its configuration are relative."""
        data = self._config_json()
        return self.path / str(data["started_in"]) if "started_in" in data else Path()

    def require_same(self, config: RunConfig) -> None:
        """Refuse to go on with `config`, if the run was begun with another. Only its steps may be raised."""
        if not self.begun:
            return
        begun = self.config()
        both = begun.to_json(), saved_paths.respelled(config.to_json(), begun.to_json(), self.started_in())
        saved, wanted = (migration.comparable(_without_folders(each), self._saved_format(), begun) for each in both)
        free = {key: saved[key] for key in ("steps", "compiled", "facts")}
        if found := differences(saved, _without_new_options(wanted, saved, config) | free):
            raise ValueError(
                f"{self.path} holds a different run: {'; '.join(found[:3])}. Choose another folder. To start from "
                f"this run's weights there, pass init_from={str(self.path)!r}, or --init-from on the command line"
            )
        if wanted["steps"] < saved["steps"]:
            raise ValueError(f"{self.path} is a run of {saved['steps']:,} steps, which may be raised but not lowered")

    @contextlib.contextmanager
    def _newest(self) -> Iterator[tuple[dict[str, Stream], dict[str, str], int]]:
        """That checkpoint as it was written, its notes, and its format."""
        if not (paths := self.checkpoints()):
            raise ValueError(f"{self.path} has no checkpoint")
        try:
            if not paths[-1].is_file():
                raise tensor_files.DamageError("it is not a file")
            with tensor_files.opened(paths[-1]) as (streams, notes):
                if notes.get("config") != fingerprint(self._config_json()):
                    raise ValueError(f"{paths[-1]} does not belong with {_CONFIG}: one was edited, damaged or replaced")
                _require_known(paths[-1], version := options.read("its format", notes.get("format", 1), int))
                yield streams, notes, version
        except tensor_files.DamageError as error:
            advice = f". Delete it to go back to {paths[-2].name}" if len(paths) > 1 else ""
            raise ValueError(f"{paths[-1]} is damaged ({error}){advice}") from None

    def require_empty(self) -> None:
        if self.begun:
            raise ValueError(f"{self.path} holds a run already. Choose a new or empty folder")
        self.require_own_folder()

    def require_own_folder(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file, but a run needs a folder")
        if self.path.exists() and not (self.path / _CONFIG).exists():
            ours = {_LOCK, _CONFIG + files.PARTIAL, CELL, CELL + files.PARTIAL}
            if any(entry.name not in ours for entry in self.path.iterdir()):
                raise ValueError(f"{self.path} is not empty, and has no {_CONFIG}. Choose a new or empty folder")

    def _saved_format(self) -> int:
        return int(self._config_json()["format"])

    def _config_json(self) -> dict[str, Any]:
        path = self.path / _CONFIG
        if not path.is_file():
            problem = f"it has no {_CONFIG}" if self.path.is_dir() else "there is no such folder"
            raise ValueError(f"{self.path} is not a run: {problem}")
        require_readable(path)
        try:
            data = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        if not isinstance(data, dict) or type(data.get("format")) is not int or data["format"] < 1:
            raise ValueError(f"{path} is damaged, or is not covey's: it has no format version")
        _require_known(path, data["format"])
        return data


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Run]:
    """Those at or anywhere under `paths`, each once, and the cells of a sweep that never began. Not their snapshots."""
    found: dict[Path, Run] = {}
    for path in paths:
        if not (top := Run(path).path).is_dir():
            raise ValueError(f"{top} is not a run: there is no such folder")
        seen, before = set[Path](), len(found)
        for folder, inside, names in os.walk(top, followlinks=True):
            real = Path(folder).resolve()
            # Other tools have a config.json too.
            is_run = CELL in names or (_CONFIG in names and (METRICS in names or "checkpoints" in inside))
            inside[:] = [] if is_run or real in seen else sorted(name for name in inside if not name.startswith("."))
            seen.add(real)
            if is_run:
                found.setdefault(real, Run(folder))
        if len(found) == before and not seen & found.keys():
            Run(top).config()  # It says what is wrong, unless this run has only just begun.
            found[top.resolve()] = Run(top)
    return list(found.values())


def _require_known(path: Path, version: int) -> None:
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}, but this covey reads up to {FORMAT}. Upgrade it")


def _without_new_options(wanted: dict[str, Any], saved: Mapping[str, Any], config: RunConfig) -> dict[str, Any]:
    """`wanted`, less the options that the user's algorithm has gained since it was `saved`, if they are not set."""
    defaults = {name: references.to_data(field.default) for name, field in options.fields(config.algo).items()}
    policies = dict(wanted["policies"])
    for name in policies.keys() & saved["policies"].keys():
        if (ours := policies[name]["algo"]) and (theirs := saved["policies"][name]["algo"]):
            kept = {key: value for key, value in ours.items() if key in theirs or value != defaults.get(key)}
            policies[name] = policies[name] | {"algo": kept}
    return wanted | {"policies": policies}


def _without_folders(config: dict[str, Any]) -> dict[str, Any]:
    """The user's algorithm is known by its module's name and its own, wherever its file lies."""
    for policy in config["policies"].values():
        if own := policy["own_algo"]:
            module = saved_paths.module_name(own["code"])
            policy["own_algo"] = f"{module}:{own['name']}" if own["needed"] else own["name"]
    return config

"""What programs may rely on. A line of interface.txt may be added, but once released, never changed or removed.

To write the file anew: python -m tests.api.test_interface
"""

import dataclasses
import inspect
from pathlib import Path

import torch

import covey
from covey.algos import Algorithm
from covey.algos.base import Networks
from covey.cli.main import COMMANDS, Parser, module_for
from covey.policy.inspection import Inspection
from covey.scenarios import BUILT_IN, FAMILIES

PINNED = Path(__file__).with_name("interface.txt")
MADE_BY_COVEY = ("Env", "Policy", "World", "Bodies", "Blueprint", "Canvas", "Step", "Frame", "Group", "Result")
MADE_BY_COVEY += ("Batch", "Networks", "Inspection", "Report", "Sweep")
HOOKS = ("actor", "build", "explore", "prepare", "minibatches", "loss", "phases", "diagnostics", "estimate")
INTERNAL = ("Frame.start", "Group.raw", "Step.frames", "Step.source")


def parameters(name, function, *, defaults=True):
    """The positional ones in order; and each keyword on a line of its own, so that more may be added."""

    def show(each):
        each = each.replace(annotation=each.empty)
        return str(each) if defaults and "0x" not in repr(each.default) else str(each.replace(default=each.empty))

    every = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    yield f"{name}({', '.join(show(each) for each in every if each.kind is not each.KEYWORD_ONLY)})"
    yield from (f"{name}(*, {show(each)})" for each in every if each.kind is each.KEYWORD_ONLY)


def describe(name, value):
    if not inspect.isclass(value):
        yield from parameters(name, value) if callable(value) else [name]
        return
    if issubclass(value, Algorithm):  # Their defaults may be retuned.
        yield from parameters(name, value, defaults=False)
        if value is Algorithm:
            yield from (line for hook in HOOKS for line in parameters(f"{name}.{hook}", getattr(value, hook)))
            yield from (f"{name}.{trait}" for trait in ("centralized", "continuous", "joint", "name"))
        return
    if name in MADE_BY_COVEY:
        yield from (
            f"{name}.{field.name}" for field in (dataclasses.fields(value) if dataclasses.is_dataclass(value) else ())
        )
    elif value.__init__ not in (object.__init__, torch.nn.Module.__init__):
        yield from parameters(name, value.__init__)
    for member, part in vars(value).items():
        if (member == "__call__" or not member.startswith("_")) and member not in getattr(
            value, "__dataclass_fields__", ()
        ):
            yield from parameters(f"{name}.{member}", part) if inspect.isfunction(part) else [f"{name}.{member}"]


def interface():
    lines = []
    for prefix, module in (("", covey), ("connectors.", covey.connectors), ("dynamics.", covey.dynamics)):
        lines += [line for name in module.__all__ for line in describe(prefix + name, getattr(module, name))]
    lines += [line for name in covey.nn.__all__ for line in parameters(f"nn.{name}", getattr(covey.nn, name).__init__)]
    lines += [*describe("Networks", Networks), *describe("Inspection", Inspection)]
    lines += [f"Batch.{column}" for column in covey.Batch.__annotations__]
    lines += [line for name, kind in BUILT_IN.items() for line in parameters(f"scenario {name}", kind)]
    for name, family in FAMILIES.items():
        lines += [f"task {name}/{task}" for task in family.tasks]
        for kind in {type(family.find(task)) for task in family.tasks}:
            lines += parameters(f"game {name}/{kind.__name__}", kind)
    for command in COMMANDS:
        module_for(command).configure(parser := Parser())
        words = [word for action in parser._actions for word in action.option_strings or [action.metavar]]
        lines += [f"covey {command} {word}" for word in words]
    return sorted({*lines} - {*INTERNAL})


def test_the_public_signatures_and_flags_are_those_that_were_promised():
    promised, found = set(PINNED.read_text().splitlines()), set(interface())
    assert sorted(promised - found) == [], "these promises are broken"
    assert sorted(found - promised) == [], "these are new: make them private, or pin them"


if __name__ == "__main__":
    PINNED.write_text("\n".join(interface()) + "\n")

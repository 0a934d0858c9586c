"""What an object leads to, whose code that is, and the digests that rest on both."""

import functools
import json
import sys

import pytest
import torch

import covey
from covey.util import digests
from covey.util.ownership import Owner, owner_of_file, owner_of_module
from covey.util.reachable import parts_of, walk


@pytest.mark.parametrize(
    ("module", "owner"),
    [(json, Owner.PYTHON), (covey, Owner.COVEY), (torch, Owner.LIBRARY), (sys.modules[__name__], Owner.USER)],
)
def test_a_module_and_its_file_have_one_owner(module, owner):
    assert owner_of_module(module.__name__) is owner_of_file(module.__file__) is owner


def test_code_without_a_file_is_the_users_unless_it_is_built_into_python():
    assert owner_of_module("builtins") is owner_of_file("<frozen os>") is Owner.PYTHON
    assert owner_of_module("a_notebook") is owner_of_file("<string>") is Owner.USER


def test_a_walk_visits_each_object_once_however_deep_or_circular():
    inner = outer = []
    for _ in range(depth := 2 * sys.getrecursionlimit()):
        outer = [outer, inner, 1.0]
    inner.append(outer)
    visited = []
    walk([outer], lambda thing: visited.append(id(thing)) or parts_of(thing))
    assert len(visited) == len(set(visited)) == depth + 1


MEMBERS = ("half", "same", "made", "size", "area")
SOURCE = """
import functools
TABLE = {"gains": [1.0, (2, "three")], "names": {"a", "b"}}

def scaled(x, by=2.0, *, plus=1):
    return [by * x * gain + plus for gain in TABLE["gains"]]

class Task:
    half = functools.partial(scaled, by=0.5)
    same = staticmethod(scaled)
    made = classmethod(lambda cls: cls())
    size = property(lambda self: self.width)
    area = functools.cached_property(lambda self: self.size**2)

    def __init__(self, width=3):
        self.width = width
"""


def test_digests_are_those_that_saved_runs_hold():
    exec(SOURCE, namespace := {"__name__": "a_notebook"})
    task = namespace["Task"]
    assert (
        digests.summary((functools.partial(task, 4), task().made, task(5), [*map(vars(task).get, MEMBERS)]))
        == "afd57b09e0df"
    )
    if sys.version_info[:2] == (3, 11):  # Bytecode differs between versions.
        assert digests.digests(task) == {
            "Task": "cb421c5c8fc4",
            "Task.<lambda>": "6665da4cb8b2",
            "scaled": "d3f802e44062",
            "Task.__init__": "72e44ebf120a",
        }

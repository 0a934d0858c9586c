"""Prepared episodes are dropped after a change to anything that the scenario can reach, and only then."""

import argparse
import collections
import functools
import operator
import threading
import types
import weakref

import numpy as np
import pytest
import torch

import covey
from covey.compiler.purity import all_same
from covey.sim.python_state import PythonState


class Plain:
    pass


class Slotted:
    __slots__ = ("gain",)


class MoreSlots(Slotted):
    __slots__ = ("other",)


class Table(dict):
    pass


def attribute(thing):
    thing.gain = 1.0
    return thing, lambda: setattr(thing, "gain", 2.0)


def item(thing, key=0):
    return thing, lambda: operator.setitem(thing, key, 2)


def within(wrap):
    thing, change = attribute(Plain())
    return wrap(thing), change


def executed(source, change):
    exec(source, namespace := {"__name__": "a_notebook", "types": types})
    return namespace["thing"], lambda: exec(change, namespace)


CHANGES = {
    **{
        kind.__name__: lambda kind=kind: attribute(kind())
        for kind in (Plain, Slotted, types.SimpleNamespace, argparse.Namespace, threading.local, torch.nn.Identity)
    },
    "inherited slot": lambda: attribute(MoreSlots()),
    "attribute of a dict": lambda: attribute(Table()),
    "item of that dict": lambda: item(Table({0: 1})),
    "tensor": lambda: item(torch.ones(2)),
    "array": lambda: item(np.ones(2)),
    "bytes": lambda: item(bytearray(2)),
    "user list": lambda: item(collections.UserList([1])),
    "chain map": lambda: item(collections.ChainMap({0: 1})),
    "item that moves": lambda: (pair := ([1], []), lambda: pair[1].append(pair[0].pop())),
    "set": lambda: within(lambda thing: {thing}),
    "weak reference": lambda: within(weakref.ref),
    "closure": lambda: within(lambda thing: lambda: thing),
    "default": lambda: within(lambda thing: lambda *, kept=thing: kept),
    "partial": lambda: within(lambda thing: functools.partial(print, end=thing)),
    "partial method": lambda: within(lambda thing: functools.partialmethod(print, thing)),
    "bound method": lambda: within(lambda thing: types.MethodType(print, thing)),
    "decorated": lambda: within(lambda thing: torch.no_grad()(lambda: thing)),
    "class attribute": lambda: executed("class Base: gain = 1\nclass thing(Base): pass", "Base.gain = 2"),
    "method": lambda: executed("class thing: f = lambda _: 1", "thing.f = lambda _: 2"),
    "global of a method": lambda: executed("gain = 1\nclass thing:\n def f(self): return gain", "gain = 2"),
    "global of a property": lambda: executed("gain = 1\nclass thing: f = property(lambda _: gain)", "gain = 2"),
    "default of a method": lambda: executed("x = []\nclass thing:\n def f(self, y=x): pass", "x.append(1)"),
    "global of a helper": lambda: executed("gain = 1\nf = lambda: gain\nthing = lambda: f()", "gain = 2"),
    "other module": lambda: executed("m = types.ModuleType('m')\nm.gain = 1\nthing = lambda: m.gain", "m.gain = 2"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_state_differs_after_a_change_and_not_before(name):
    scenario = type("Case", (covey.Scenario,), {})()
    scenario.thing, change = CHANGES[name]()
    state = PythonState(scenario)
    before = state.read()
    assert all_same(state.read(), before)
    change()
    assert not all_same(state.read(), before)

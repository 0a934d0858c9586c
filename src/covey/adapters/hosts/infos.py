"""Any env's info as tensors of fixed names and shapes, for a host that must declare them beforehand."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from covey.adapters.hosts.hosted_env import HostedEnv
from covey.core.env import Env
from covey.core.infos import entries
from covey.util.seeds import GLOBAL_GENERATORS, SeparateStreams

_ALL = slice(None)


class _Entry(NamedTuple):
    group: str
    name: str
    at: tuple[slice, slice]
    """Along the env and agent axes."""
    value: Tensor
    """``[env or 1, agent or 1, ...]``. One number has a last axis of 1."""


class Infos:
    """Each agent gets what is its own, and whatever is said of the whole env."""

    def __init__(self, hosted: HostedEnv) -> None:
        env = hosted.env
        self._warned: set[str] = set()
        self.blank: dict[tuple[str, str], Tensor] = {}
        """Zeros ``[env, agent, ...]``, by group and name."""
        for info in (_trial_info(hosted), hosted.now.info):
            for group, name, _, value in _entries(env, info):
                if (group, name) not in self.blank:
                    shape = (env.num_envs, env.groups[group].size, *value.shape[2:])
                    self.blank[group, name] = value.new_zeros(shape, device=env.device)

    def read(self, env: Env, info: Mapping[str, Any]) -> dict[tuple[str, str], Tensor]:
        """Like `blank`, with the values that `info` has."""
        found = {key: torch.zeros_like(zeros) for key, zeros in self.blank.items()}
        for group, name, at, value in _entries(env, info):
            whole = found.get((group, name))
            if whole is not None and whole.shape[2:] == value.shape[2:]:
                whole[at] = value
            elif name not in self._warned:
                self._warned.add(name)
                warnings.warn(
                    f"info[{name!r}] is left out, as its shape was not known when the env was made. "
                    "Give it at every reset and step, in one shape",
                    stacklevel=1,
                )
        return found


def _trial_info(hosted: HostedEnv) -> Mapping[str, Any]:
    """The info of a first step, taken by a copy; or none, if that cannot be done."""
    streams = SeparateStreams(0)  # Whatever it draws from the global generators is put back.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), GLOBAL_GENERATORS, streams.in_use():
        env = copy.deepcopy(hosted).env
        env.reset(seed=0)
        return env.step(env.sample_actions()).info
    return {}


def _entries(env: Env, info: Mapping[str, Any]) -> Iterator[_Entry]:
    columns_of = {id_: (name, slice(i, i + 1)) for name, group in env.groups.items() for i, id_ in enumerate(group.ids)}
    everyone = [(name, _ALL) for name in env.groups]
    sources: list[tuple[slice, Any]] = [(_ALL, info)]
    if isinstance(each := info.get("envs"), list):  # Another library's envs each have their own.
        sources = [(_ALL, {**info, "envs": None}), *((slice(i, i + 1), own) for i, own in enumerate(each))]
    for rows, given in sources:
        for key, part in given.items() if isinstance(given, Mapping) else ():
            is_own = key in columns_of and isinstance(part, Mapping)
            for name, value in _leaves(part if is_own else {key: part}):
                tensor = value if rows is _ALL else _numbers(value)
                if not isinstance(tensor, Tensor) or (rows is _ALL and tensor.shape[:1] != (env.num_envs,)):
                    continue
                for group, columns in [columns_of[key]] if is_own else everyone:
                    by_agent = rows is _ALL and not is_own and tensor.shape[1:2] == (env.groups[group].size,)
                    spread = tensor if by_agent else tensor[:, None]
                    yield _Entry(group, name, (rows, columns), spread if spread.ndim > 2 else spread[..., None])


def _leaves(info: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in entries(info):
        if isinstance(value, tuple) and any(isinstance(part, Tensor | Mapping | tuple) for part in value):
            yield from _leaves({name: dict(enumerate(value))})
        else:
            yield name, value


def _numbers(value: Any) -> Tensor | None:
    """``[1, ...]``. Whole numbers become floats, since the same entry may hold a fraction later."""
    try:
        array = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    except (TypeError, ValueError):
        return None
    if array.dtype.kind not in "biuf" or not array.size:
        return None
    return torch.from_numpy(array[None].astype(bool if array.dtype.kind == "b" else np.float32))

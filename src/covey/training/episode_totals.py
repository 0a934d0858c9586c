"""Adding up episodes as they are played, for both training and evaluation."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from covey.core.step import Step
from covey.policy.mapping import PolicyMapping
from covey.util.nested import Tensors

Totals: TypeAlias = dict[str, np.ndarray]
"""By name, ``[episode]`` or ``[episode, agent]``."""


def starting_totals(first: Step) -> Tensors:
    """Of the episode of each env, ``[env]`` or ``[env, agent]``, as it begins."""
    totals = {key: alive.float() for key, alive in _present(first).items()}
    return {"length": torch.zeros_like(playing := _anyone_acts(first)), "playing": playing} | totals


def with_room(totals: Tensors, step: Step) -> Tensors:
    """With zeros for those of its rewards that have not been met before."""
    return totals | {key: torch.zeros_like(value) for key, value in _rewards(step).items() if key not in totals}


def tally(totals: Tensors, step: Step) -> tuple[Tensors, Tensors]:
    """Count one step: the totals to go on with, and those of the episodes so far, which are whole where it is done."""
    added, present = _rewards(step) | {"length": totals["playing"]} | _present(step.final or step), _present(step)
    so_far = {key: total + added[key] if key in added else total for key, total in totals.items() if key != "playing"}
    done, going_on = step.done.unsqueeze(1), {"playing": _anyone_acts(step)}
    for key, total in so_far.items():
        if key in present:
            going_on[key] = torch.where(done, present[key], total)
        else:
            going_on[key] = total.masked_fill(done if total.ndim > 1 else step.done, 0.0)
    return going_on, so_far


def figures_of(finished: Sequence[Totals], groups: Iterable[str], counted: Mapping[str, Tensor] | None) -> Totals:
    """Each float64 ``[episode]``. `counted` is 1 for each ``[agent]`` that is scored; by default all are.

    They are ``length``, ``success`` if the env reports it, ``return`` (the mean over the scored agents that took
    part), ``<group>/return``, ``<group>/reward/<term>``, and ``info/<key>`` for each number in the last info.
    """
    totals, weights = stacked(finished, "length"), {name: flags.numpy() for name, flags in (counted or {}).items()}
    sums, numbers = {}, {key: rows for key, rows in totals.items() if rows.ndim == 1}
    for key in [key for key in totals if key not in numbers]:
        weight = weights.get(key.split("/")[0])
        rows = totals[key] if weight is None or not weight.any() else totals[key] * weight
        sums[key] = np.count_nonzero(rows, 1) if key.split("/", 1)[1] == "took_part" else rows.sum(1)
    agents = {name: sums.pop(f"{name}/took_part") for name in groups}
    scored = [name for name in agents if name not in weights or weights[name].any()]
    everyone = np.maximum(sum(agents[name] for name in scored), 1)
    figures: Totals = {key: numbers.pop(key) for key in ("length", "success") if key in numbers}
    figures["return"] = sum(sums[f"{name}/return"] for name in scored) / everyone
    figures |= {key: total / np.maximum(agents[key.split("/")[0]], 1) for key, total in sums.items()}
    return {key: rows.astype(np.float64) for key, rows in (figures | numbers).items()}


def joined(*figures: Totals) -> Totals:
    """Of all those sets of episodes, some of which may be empty. The latest set decides the order of the keys."""
    columns = stacked([each for each in figures if each], "return")
    return {key: columns[key] for each in reversed(figures) for key in each}


def learning_agents(mapping: PolicyMapping) -> dict[str, Tensor]:
    """`counted`, for the groups in which there are opponents."""
    flags = {name: [p in mapping.learning.values() for p in players] for name, players in mapping.players.items()}
    return {name: torch.tensor(each).float() for name, each in flags.items() if not all(each)}


def stacked(parts: Sequence[Totals], common: str) -> Totals:
    """The episodes of all `parts`, each of which has the key `common`."""
    if len(parts) == 1:
        return dict(parts[0])
    examples = {key: rows for part in parts for key, rows in part.items()}

    def column(part: Totals, key: str) -> np.ndarray:
        missing = math.nan if key.startswith("info/") else 0  # Some envs report success only when it is true.
        like = examples[key]
        return part[key] if key in part else np.full((len(part[common]), *like.shape[1:]), missing, like.dtype)

    return {key: np.concatenate([column(part, key) for part in parts]) for key in examples}


def _rewards(step: Step) -> Tensors:
    rewards = {}
    for name, frame in step.frames.items():
        rewards[f"{name}/return"] = frame.reward.detach()
        rewards |= {f"{name}/reward/{term}": value.detach() for term, value in frame.reward_terms.items()}
    return rewards


def _present(step: Step) -> Tensors:
    return {f"{name}/took_part": frame.alive for name, frame in step.frames.items()}


def _anyone_acts(step: Step) -> Tensor:
    """``[env]``: 1 or 0."""
    return functools.reduce(torch.bitwise_or, (frame.acting.any(1) for frame in step.frames.values())).float()

"""`imitate`."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from covey.adapters import recordings
from covey.adapters.playback import Playback
from covey.algos import Algorithm
from covey.algos.cloning import Cloning
from covey.api import envs, players, trained_on
from covey.api.choices import Choices
from covey.api.env_resolution import resolve_env
from covey.api.idle_options import require_effective_options, require_effective_settings
from covey.api.progress import PlainConsole
from covey.api.train_options import TrainOptions
from covey.core.env import Env
from covey.core.sides import read_sides
from covey.core.step import Group
from covey.policy.facade import Policy, mapping_of
from covey.policy.mapping import PolicyMapping
from covey.policy.specs import RANDOM, PolicySpec
from covey.training.checkpointer import Checkpointer
from covey.training.loop import fit
from covey.training.overrides import Expert
from covey.training.run import Run
from covey.training.stopping import StopRequests
from covey.training.trainer import Trainer
from covey.util.torch_mode import standard_mode

_NUM_ENVS = (100, 25)  # for a scenario, and for another library's env
_OF_CLONING = ("lr", "lr_decay", "max_grad_norm", "rollout_steps", "epochs", "minibatch_size", "sequence_length")
_STEPS, _PASSES = 100_000, 4  # by default; the latter over a recording


@standard_mode(gradients=True)
def imitate(
    env: Any,
    expert: players.AnyPolicy | Sequence[Mapping[str, Any]],
    algo: str | Algorithm | type[Algorithm] | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    num_envs: int | None = None,
    out: str | os.PathLike[str] | None = None,
    env_args: Mapping[str, Any] | None = None,
    algo_args: Mapping[str, Any] | None = None,
    connectors: Any = None,
    encoder: Any = None,
    team_encoder: Any = None,
    device: str | torch.device | None = None,
    verbose: bool = True,
) -> Policy:
    """A policy that does as `expert` does, by behaviour cloning. `covey.train` takes it as `init_from`.

    It has the networks that `covey.train` would build from the same arguments, which mean the same here. If the
    expert is a `Policy`, its agents share weights as they did there, and its opponents stay as they were.

    Args:
        expert: The scenario's ``"heuristic"``; a `Policy` or a run's folder; a function from a `Step` to actions; or
            recorded episodes. Those are a list of dicts, each with ``obs`` and ``action`` that lead with
            ``[time, agent]``, and perhaps a `Frame`'s ``mask``, ``alive``, ``acting``, ``reward`` and ``position``.
            With several groups, an episode has such a dict for each.
        steps: How many of the expert's to learn from. By default 100,000, or four times as many as were recorded
            if that is more. They are spread evenly over a recording.
        out: A new folder, in which to save the policy for `covey.load`.
    """
    keywords = {name: value for name, value in locals().items() if name not in ("env", "env_args", "expert")}
    given, recorded = TrainOptions(**keywords), isinstance(expert, list | tuple | Mapping)
    if out is not None:
        Run(out).require_empty()
    expert, env = (expert, resolve_env(env, env_args)) if recorded else players.resolve(expert, env, env_args)  # type: ignore[arg-type]
    if (choices := Choices(env, given)).kind.models:
        raise ValueError(f"{choices.kind.name} acts through a model of the env, which cannot be cloned from actions")
    with StopRequests() as stop, contextlib.ExitStack() as stack:
        opening = functools.partial(envs.opened, choices.env, num_envs=given.num_envs, seed=given.seed, device=device)
        batch = stack.enter_context(opening(usual_num_envs=_NUM_ENVS, eager=True))
        require_effective_options(env.name, batch)
        width, whole_episodes = batch.num_envs, max((given.steps or _STEPS) // (batch.step_limit() or 1), 1)
        if not recorded and whole_episodes < width:  # With so many envs, the expert would never get to the end of one.
            batch = stack.enter_context(opening(usual_num_envs=(whole_episodes, whole_episodes), eager=True))
        clone, trainer = _student(choices, batch, expert, width, recorded=recorded)
        require_effective_settings(choices, trainer)
        fit(Checkpointer(trainer), stop, reporters=(), callbacks=())
    if given.verbose:
        losses = ", ".join(f"{key} {value:.3g}" for key, value in trainer.metrics().items() if key.endswith("_loss"))
        label = clone.config.algo_spec.label
        PlainConsole().print(f"Cloned {trainer.steps:,} steps on {env.name}, for {label}: {losses}")
    clone.load_weights(trainer.mapping.weights(), {})  # It has no critics.
    if out is not None:
        Run(out).write_policy(clone, trainer.steps)
    return trained_on.remember(Policy(clone), choices.env)


def _student(choices: Choices, env: Env, expert: Any, width: int, *, recorded: bool) -> tuple[PolicyMapping, Trainer]:
    """The clone, untrained; and a trainer for its weights, which plays the expert's steps back in `width` envs."""
    given, teacher = choices.given, mapping_of(expert) if isinstance(expert, Policy) else None
    first, algorithm, steps = env.reset(seed=given.seed), choices.algorithm(env), given.steps or _STEPS
    names, opponents = _assignment(teacher, env.groups) if teacher else (None, {})
    planned = choices.policies(env, algorithm, names, has_heuristic=False)
    specs = {key: spec for key, spec in planned.items() if spec.learns} | opponents
    locates = algorithm.link_range is not None
    if recorded:
        recording = recordings.read(env, [expert] if isinstance(expert, Mapping) else expert)
        if locates and any(rows["position"] is None for rows in recording.rows.values()):
            raise ValueError("with a link_range, the recorded episodes need each agent's position")
        steps = given.steps or max(_STEPS, _PASSES * len(recording.is_last))
    sides = read_sides(env.sides or [], env.groups)
    config = choices.config(env, first, {}, steps=steps, num_envs=width, policies=specs, sides=sides)
    clone = PolicyMapping(config, env.device)
    if not recorded:
        act = players.actor(expert, env, given.seed)
        if teacher:  # Its opponents draw their actions, as in training.
            act = teacher.fork(given.seed, masked=teacher.config.use_masks, opponents_draw=True)
        locates |= any(spec.algo and spec.algorithm.link_range is not None for spec in opponents.values())
        recording = recordings.record(env, first, act, steps, positions=locates)
    playback = Playback(env, recording, width, given.seed, shuffled=not any(m.blank for m in clone.learning.values()))
    # Scripts and heuristics need the env.
    unscripted = {key: replace(spec, script=None, heuristic=False) for key, spec in specs.items()}
    cloning = Cloning(**{key: getattr(algorithm, key) for key in _OF_CLONING if key in (given.algo_args or {})})
    config = replace(config, policies=unscripted, compiled=choices.compiles(cloning, width, env.device))
    trainer = Trainer(playback, playback.reset(), config, instead=cloning)
    trainer.collector.use(Expert(playback.actions))
    return clone, trainer


def _assignment(expert: PolicyMapping, groups: Mapping[str, Group]) -> tuple[dict[str, str], dict[str, PolicySpec]]:
    """Each agent's policy for `plan_policies`, with "random" in the place of an opponent; and the real opponents."""
    names, opponents = dict[str, str](), dict[str, PolicySpec]()
    for name, spec in expert.config.policies.items():
        columns = {}
        for group in filter(groups.__contains__, spec.columns):
            size, trained = groups[group].size, expert.config.groups[group].size
            if size != trained and len(spec.columns[group]) != trained:
                raise ValueError(f"several policies share the {trained} agents of {group!r}, but this env has {size}")
            columns[group] = spec.columns[group] if size == trained else tuple(range(size))
            names |= {groups[group].names[column]: name if spec.learns else RANDOM for column in columns[group]}
        if columns and not spec.learns:
            weights = dict(expert.modules[name].state_dict()) if spec.algo else None
            opponents[name] = replace(spec, columns=columns, weights=weights)
    return names, opponents

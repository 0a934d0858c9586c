"""`imitate`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from covey.adapters.recordings import Playback
from covey.algos import Algorithm
from covey.algos.cloning import Cloning
from covey.api import envs, players
from covey.api.choices import Choices, find_algorithm
from covey.api.progress import PlainConsole
from covey.core import options
from covey.core.env import Env, facts_for_export
from covey.core.sides import read_sides
from covey.core.torch_mode import standard_mode
from covey.policy.assignment import plan_policies
from covey.policy.config import RunConfig
from covey.policy.facade import Policy
from covey.training.loop import fit
from covey.training.run import Run
from covey.training.stopping import StopRequests
from covey.training.substitutes import Expert
from covey.training.trainer import Trainer

_NUM_ENVS = (100, 25)  # for a scenario, and for another library's env


@standard_mode(gradients=True)
def imitate(
    env: Any,
    expert: players.AnyPolicy | Sequence[Mapping[str, Any]],
    algo: str | Algorithm | type[Algorithm] | None = None,
    *,
    steps: int = 100_000,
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

    It has the networks that `covey.train` would build from the same arguments, which mean the same here.

    Args:
        expert: The scenario's ``"heuristic"``; a `Policy` or a run's folder; a function from a `Step` to actions; or
            recorded episodes. Those are a list of dicts, each with ``obs`` and ``action`` that lead with
            ``[time, agent]``, and perhaps a `Frame`'s ``mask``, ``alive``, ``acting``, ``reward`` and ``position``.
            With several groups, an episode has such a dict for each.
        steps: How many of the expert's to learn from. Recorded episodes are played as often as that takes.
        out: A new folder, in which to save the policy for `covey.load`.
    """
    name, steps, seed = envs.name_of(env), options.read("steps", steps, int, least=1), options.read_seed(seed)
    verbose, choices = options.read("verbose", verbose, bool), Choices(find_algorithm(algo), name, None)
    if choices.kind.models:
        raise ValueError(f"{choices.kind.name} acts through a model of the env, which cannot be cloned from actions")
    run = None if out is None else Run(out)
    if run is not None:
        run.require_empty()
    if not (recorded := isinstance(expert, list | tuple | Mapping)):
        expert, env, env_args = players.resolve(expert, env, env_args)  # type: ignore[arg-type]
    env_args = choices.env_args(env, env_args)
    with StopRequests() as stop, contextlib.ExitStack() as stack:
        batch = stack.enter_context(
            envs.opened(
                env, env_args, num_envs=num_envs, usual_num_envs=_NUM_ENVS, seed=seed, device=device, eager=True
            )
        )
        first, arguments = batch.reset(seed=seed), envs.arguments_of(batch)
        choices.meet(batch)
        algorithm = choices.algorithm(arguments, algo_args)
        encoders = {"encoder": encoder, "team_encoder": team_encoder}
        specs = plan_policies(batch.groups, algorithm, None, choices.connectors(connectors), encoders)
        config = RunConfig(
            env=name,
            env_args=arguments,
            steps=steps,
            seed=seed,
            num_envs=batch.num_envs,
            groups=batch.groups,
            masked=tuple(group for group, frame in first.items() if frame.mask is not None),
            policies=specs,
            plan=choices.plan,
            facts=facts_for_export(batch),
            sides=read_sides(batch.sides or [], batch.groups),
        )
        source: Env = batch
        if recorded:
            episodes: Any = [expert] if isinstance(expert, Mapping) else expert
            source = playback = Playback(batch, episodes, batch.num_envs, seed)
            first, act = playback.reset(), lambda _: playback.actions()
            if algorithm.link_range is not None and any(frame.position is None for frame in first.values()):
                raise ValueError("with a link_range, the recorded episodes need each agent's position")
        else:
            act = players.actor(expert, batch, seed)
        trainer = Trainer(source, first, config, instead=Cloning())
        trainer.collector.substitutes = Expert(act)
        fit(trainer, None, None, reporters=(), callbacks=(), checkpoint_seconds=0, provenance={}, stop=stop)
    if verbose:
        losses = ", ".join(f"{key} {value:.3g}" for key, value in trainer.metrics().items() if key.endswith("_loss"))
        PlainConsole().print(f"Cloned {trainer.steps:,} steps on {name}, for {config.algo_spec.label}: {losses}")
    trainer.mapping.load_weights(trainer.mapping.weights(), {})  # It has no critics.
    if run is not None:
        run.write_policy(trainer.mapping, trainer.steps)
    return players.remembering_env(trainer.policy, env, env_args)

"""`train`."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import torch

from covey.algos import Algorithm
from covey.api import envs
from covey.api.presets import PRESETS, preset_for
from covey.api.progress import ProgressDisplay
from covey.core import options
from covey.training.config import RunConfig
from covey.training.loop import fit
from covey.training.policy import Policy
from covey.training.run import Run
from covey.training.trainer import Trainer


def train(
    env: Any,
    algo: str | Algorithm | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    num_envs: int | None = None,
    out: str | os.PathLike[str] | None = None,
    env_args: Mapping[str, Any] | None = None,
    algo_args: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    checkpoint_seconds: float = 5.0,
    verbose: bool = True,
) -> Policy:
    """Train a policy for every group of `env`. What is left out comes from the scenario's preset.

    Ctrl-C saves the run, then raises KeyboardInterrupt.

    Args:
        env: Anything that `covey.make` takes, or an env that it made.
        algo: A name, such as ``"ppo"``, which gets the preset's settings; or settings of your own, such as
            ``covey.PPO(lr=1e-3)``, which are taken as they are.
        steps: Env steps in total, rounded up to a whole step of the batch.
        seed: Decides the episodes, the first weights and the exploration.
        num_envs: How many envs to step together.
        out: A folder for the run. The same call with the same folder resumes it. Without it, nothing is saved.
        env_args: Keywords for `covey.make`.
        algo_args: Settings that override those of an algorithm given by name.
        device: Where to simulate and learn; by default the CPU.
        checkpoint_seconds: How often to save.
        verbose: Show the settings and the progress.
    """
    name = envs.name_of(env)
    preset = preset_for(name)
    steps = options.read("steps", preset.steps if steps is None else steps, int, least=1)
    seed = options.read_seed(seed)
    checkpoint_seconds = options.read("checkpoint_seconds", checkpoint_seconds, float, least=0)
    run = None if out is None else Run(out)
    with contextlib.ExitStack() as stack:
        batch = stack.enter_context(
            envs.opened(env, env_args, num_envs=num_envs, usual_num_envs=preset.num_envs, seed=seed, device=device)
        )
        arguments = envs.arguments_of(batch)
        algorithm = preset.algorithm(algo, arguments, algo_args)
        first = batch.reset(seed=seed)
        config = RunConfig(
            env=name,
            env_args=arguments,
            algo=algorithm,
            steps=steps,
            seed=seed,
            num_envs=batch.num_envs,
            groups=batch.groups,
            masked=tuple(group for group, frame in first.items() if frame.mask is not None),
        )
        trainer = Trainer(batch, first, config)
        display = None
        if options.read("verbose", verbose, bool):
            display = stack.enter_context(
                ProgressDisplay(config, run, preset=name in PRESETS and algorithm is not algo)
            )
        fit(trainer, run, display, checkpoint_seconds)
    return trainer.policy

"""`train`."""

import contextlib
import functools
import os
import socket
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import torch

from covey.adapters import makers
from covey.algos import Algorithm
from covey.api import envs, players
from covey.api.evaluation import USUAL_NUM_ENVS
from covey.api.presets import PRESETS, preset_for
from covey.api.progress import ProgressDisplay
from covey.api.recording import record
from covey.api.tracking import WandbReporter
from covey.core import nested, options, references
from covey.core.env import Env
from covey.core.nested import Tensors
from covey.parallel import cluster, launch
from covey.training import evaluation, lineup
from covey.training.config import RunConfig
from covey.training.judge import Judge
from covey.training.loop import Callback, Reporter, fit
from covey.training.policy import Policy, load_module
from covey.training.roles import RANDOM
from covey.training.run import Run
from covey.training.trainer import Trainer

_EVALUATIONS_TO_A_TARGET, _EVAL_EPISODES = 30, 100
_FILMED_STEPS, _FILMED_PIXELS = 100, 320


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
    policies: Mapping[str, Any] | None = None,
    connectors: Any = None,
    encoder: Any = None,
    use_masks: bool = True,
    init_from: Policy | str | os.PathLike[str] | None = None,
    eval_every: int | None = None,
    eval_episodes: int = _EVAL_EPISODES,
    eval_env: Any = None,
    eval_opponent: Any = None,
    target_return: float | None = None,
    callbacks: Sequence[Callback] = (),
    device: str | torch.device | None = None,
    workers: int | None = None,
    ray: str | None = None,
    wandb: str | None = None,
    deterministic_kernels: bool = False,
    checkpoint_seconds: float = 5.0,
    verbose: bool = True,
) -> Policy:
    """Train a policy for `env`. What is left out comes from the scenario's preset, or the defaults.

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
        policies: Maps groups or agents to the name of a policy to train, or to an opponent: ``"random"``, a
            `Policy`, which stays frozen, or a function from a `Frame` to actions. By default each group has
            a policy of its own name.
        connectors: A list of `Connector`s, or a dict of lists by policy name. They replace the preset's.
        encoder: An `nn.Module` from observations to ``[batch, feature]``, or what makes one from their
            space; or a dict of those by policy name.
        use_masks: If false, the policy is not shown the masks. Its illegal actions reach the env, and are counted.
        init_from: A policy, or the folder of a run, whose weights to start from.
        eval_every: Evaluate after this many steps, and at the end. The best weights are kept, and returned.
        eval_episodes: For each evaluation.
        eval_env: Where to evaluate; by default a second env like `env`.
        eval_opponent: As `opponent` in `covey.evaluate`. Self-play in a zero-sum game defaults to ``"random"``.
        target_return: Stop once an evaluation reaches this.
        callbacks: Each is called with every row of metrics and the policy. Returning True stops the run.
        device: Where to simulate and learn; by default the CPU.
        workers: How many processes share the envs and the learning; by default 1, or all that torchrun started.
            `steps`, `num_envs` and the algorithm's batch sizes are totals over them.
        ray: The address of a Ray cluster on which to run them, or ``"auto"``. They must all be able to reach `out`.
        wandb: A Weights & Biases project to log to, as ``"project"`` or ``"entity/project"``.
        deterministic_kernels: Make torch use only deterministic kernels. On a CPU, it does anyway.
        checkpoint_seconds: How often to save; 0 for after every update.
        verbose: Show the settings and the progress.
    """
    request = dict(locals())
    name = envs.name_of(env)
    preset = preset_for(name)
    kind = preset.kind(algo)
    usual_steps, usual = preset.budget(kind)
    steps = options.read("steps", usual_steps if steps is None else steps, int, least=1)
    seed = options.read_seed(seed)
    use_masks = options.read("use_masks", use_masks, bool)
    checkpoint_seconds = options.read("checkpoint_seconds", checkpoint_seconds, float, least=0)
    plan = {
        "init_from": None if init_from is None else str(init_from),
        "eval_every": options.read("eval_every", eval_every, int | None, least=1),
        "eval_episodes": options.read("eval_episodes", eval_episodes, int, least=1),
        "eval_opponent": references.to_data(eval_opponent),
        "target_return": options.read("target_return", target_return, float | None),
    }
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise ValueError(f"callbacks must be a list of functions of (metrics, policy), got {callbacks!r}")
    workers = options.read("workers", workers, int | None, least=1)
    wandb = options.read("wandb", wandb, str | None)
    if isinstance(env, Env) and (ray is not None or (workers or 1) > 1):
        raise ValueError("each worker makes its own envs, so give the env as `covey.make` takes it, with env_args")
    _shares(num_envs, usual, workers or 1)
    if ray is not None:
        return _on_cluster(request)
    with contextlib.ExitStack() as stack:
        again = functools.partial(_train_elsewhere, request | {"callbacks": ()}, makers.registered(name))
        crew, device = stack.enter_context(launch.joined(workers, device, again))
        run = Run(out) if out is not None and crew.leads else None
        num_envs, usual = _shares(num_envs, usual, crew.size)
        env_args = env_args if kind.continuous else envs.preferring_choices(env, env_args)
        batch = stack.enter_context(
            envs.opened(env, env_args, num_envs=num_envs, usual_num_envs=usual, seed=seed, device=device)
        )
        if not use_masks:
            stack.enter_context(batch._passing_illegal())
        if options.read("deterministic_kernels", deterministic_kernels, bool):
            stack.enter_context(_deterministic_kernels())
        arguments = envs.arguments_of(batch)
        algorithm = preset.algorithm(algo, arguments, algo_args)
        _warn_of_the_futile(algorithm, steps, plan)
        connectors = preset.connectors if connectors is None and algorithm is not algo else connectors
        begun = crew.lead(lambda: run.config().env_args if run and run.checkpoints() else None)
        if begun is not None:
            arguments = envs.without_newer_options(batch, arguments, begun)
        batch._offset = crew.rank * batch.num_envs
        first = batch.reset(seed=seed)
        config = RunConfig(
            env=name,
            env_args=arguments,
            steps=steps,
            seed=seed,
            num_envs=batch.num_envs * crew.size,
            workers=crew.size,
            groups=batch.groups,
            masked=tuple(group for group, frame in first.items() if frame.mask is not None),
            use_masks=use_masks,
            roles=lineup.plan_roles(batch.groups, algorithm, policies, connectors, encoder),
            plan=plan,
        )
        trainer = Trainer(batch, first, config)
        if init_from is not None and begun is None:
            _start_from(trainer, init_from)
        trainer.agree()
        judge = _judge(stack, batch, trainer.policy, eval_env, eval_opponent, leads=crew.leads)
        reporters: list[Reporter] = []
        places = crew.gather(f"{batch.device} of {socket.gethostname()}")
        if options.read("verbose", verbose, bool) and crew.leads:
            tuned = name in PRESETS and algorithm is not algo
            display = ProgressDisplay(trainer, batch._mask_sources, places, run, preset=tuned)
            reporters.append(stack.enter_context(display))
        if wandb is not None and crew.leads:
            film = functools.partial(_film, trainer.policy, batch)
            reporters.append(stack.enter_context(WandbReporter(wandb, config, run, film)))
        callbacks = callbacks if crew.leads else ()
        fit(trainer, run, judge, reporters=reporters, callbacks=callbacks, checkpoint_seconds=checkpoint_seconds)
    if judge is not None and judge.best:
        load_module(trainer.policy._modules, judge.best)
    return trainer.policy


def _warn_of_the_futile(algorithm: Algorithm, steps: int, plan: Mapping[str, Any]) -> None:
    known = options.fields(algorithm)
    idle = {name: need for name, need in algorithm._idle().items() if getattr(algorithm, name) != known[name].default}
    if plan["eval_episodes"] != _EVAL_EPISODES and plan["eval_every"] is None and plan["target_return"] is None:
        idle["eval_episodes"] = "eval_every or target_return"
    for name, need in idle.items():
        warnings.warn(f"{name} has no effect without {need}", stacklevel=3)
    if steps <= (warmup := getattr(algorithm, "warmup_steps", 0)):
        warnings.warn(f"nothing will be learned: steps={steps:,} is within warmup_steps={warmup:,}", stacklevel=3)


def _on_cluster(request: dict[str, Any]) -> Policy:
    if request["out"] is None:
        raise ValueError("ray needs out: a folder that every machine of the cluster can reach, to restart from")
    address = options.read("ray", request["ray"], str)
    workers = options.read("workers", request["workers"] or 1, int)
    out = Run(request["out"]).path.resolve()
    request = request | {"ray": None, "workers": workers, "out": out}
    job = functools.partial(_train_elsewhere, request, makers.registered(envs.name_of(request["env"])))
    config, weights = cluster.run(job, address, workers, request["device"], out.parent)
    load_module((policy := Policy(config, torch.device("cpu")))._modules, weights)
    return policy


def _train_elsewhere(request: dict[str, Any], specs: Mapping[str, Any]) -> tuple[RunConfig, Tensors]:
    """In another process, which has not run the user's script, and so lacks any Gymnasium `specs` that it made."""
    gymnasium.registry.update(specs)
    policy = train(**request)
    return policy._config, {name: tensor.cpu() for name, tensor in policy._modules.state_dict().items()}


def _shares(num_envs: Any, usual: tuple[int, int], workers: int) -> tuple[int | None, tuple[int, int]]:
    """One worker's part of `num_envs`, and of the `usual` numbers, which are rounded up."""
    if (total := options.read("num_envs", num_envs, int | None, least=1)) and total % workers:
        raise ValueError(f"num_envs must be a multiple of workers={workers}, got {total}")
    return total and total // workers, (-(-usual[0] // workers), -(-usual[1] // workers))


def _film(policy: Policy, batch: Env, out: Path) -> None:
    source, keywords = envs.twin_of(batch)
    record(policy, source, out=out, env_args=keywords, steps=_FILMED_STEPS, size=_FILMED_PIXELS)


def _start_from(trainer: Trainer, source: Policy | str | os.PathLike[str]) -> None:
    if isinstance(source, Policy):
        trainer.start_from(nested.flatten({"policy": source._modules.state_dict()}), list(source._pilots))
        return
    run = Run(source)
    names, saved = [name for name, role in run.config().roles.items() if role.algo], run.read_checkpoint()
    trainer.start_from(saved | nested.flatten({"policy": nested.under("best", saved)}), names)


def _judge(
    stack: contextlib.ExitStack, batch: Env, policy: Policy, env: Any, opponent: Any, *, leads: bool
) -> Judge | None:
    config = policy._config
    every, episodes, target = (config.plan[key] for key in ("eval_every", "eval_episodes", "target_return"))
    if every is None and target is None:
        if env is not None or opponent is not None:
            raise ValueError("eval_env and eval_opponent need eval_every or target_return")
        return None
    every = every or max(1, config.steps // _EVALUATIONS_TO_A_TARGET)
    if not leads:  # It is told the results.
        return Judge(None, every, target)
    if env is batch:
        raise ValueError("eval_env must not be the env that is being trained on")
    source, keywords = envs.twin_of(batch) if env is None else players.resolve(policy, env, None)[1:]
    usual, seed = (min(episodes, USUAL_NUM_ENVS[0]), min(episodes, USUAL_NUM_ENVS[1])), config.seed ^ 2**31
    arena = stack.enter_context(
        envs.opened(source, keywords, num_envs=None, usual_num_envs=usual, seed=seed, device=batch.device)
    )
    evaluation.require_fit(policy, arena)
    if opponent is None and evaluation.is_contest(policy, arena):
        opponent = RANDOM  # Against itself, every policy would score alike.
    evaluate = functools.partial(evaluation.score, env=arena, episodes=episodes, seed=seed, opponent=opponent)
    return Judge(evaluate, every, target)


@contextlib.contextmanager
def _deterministic_kernels() -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Without it, cuBLAS has no such kernels.
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)

"""`train`."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from covey.adapters.env import AdaptedEnv, keep_unmasked
from covey.algos import Algorithm
from covey.api import envs, opponents, trained_on
from covey.api.assessing import evaluates, evaluator_for
from covey.api.choices import Choices, find_algorithm
from covey.api.env_resolution import is_safe_name, resolve_env
from covey.api.idle_options import require_effective_options
from covey.api.presets import PresetName
from covey.api.progress import ProgressDisplay
from covey.api.provenance import provenance
from covey.api.recording import record
from covey.api.siding import shown_sides
from covey.api.tracking import WandbReporter
from covey.core.env import (
    Env,
    passing_illegal,
)
from covey.core.sides import read_sides
from covey.parallel import cluster, launch
from covey.policy.assignment import plan_policies
from covey.policy.config import RunConfig
from covey.policy.facade import Policy, mapping_of
from covey.policy.mapping import PolicyMapping
from covey.policy.sides import check_communication
from covey.training.curriculum import Curriculum, Stages
from covey.training.loop import Callback, Reporter, fit
from covey.training.periodic_evaluation import best_weights
from covey.training.run import Run
from covey.training.stopping import StopRequests
from covey.training.trainer import Trainer
from covey.util import nested, options, references, seeds
from covey.util.nested import Tensors
from covey.util.options import PairingError
from covey.util.torch_mode import standard_mode

_EVAL_EPISODES, _POOL_SHARE, _CHECKPOINT_SECONDS = 100, 0.5, 5.0
_FILMED_STEPS, _FILMED_PIXELS = 100, 320


@standard_mode(gradients=True)
def train(
    env: Any,
    algo: str | Algorithm | type[Algorithm] | None = None,
    *,
    preset: Literal["default", "best", "none"] | None = None,
    steps: int | None = None,
    seed: int = 0,
    num_envs: int | None = None,
    out: str | os.PathLike[str] | None = None,
    env_args: Mapping[str, Any] | None = None,
    algo_args: Mapping[str, Any] | None = None,
    policies: Mapping[str, Any] | None = None,
    connectors: Any = None,
    encoder: Any = None,
    team_encoder: Any = None,
    critic_encoder: Any = None,
    sides: Sequence[Sequence[str]] | None = None,
    self_play: Literal["pool"] | None = None,
    pool_share: float = _POOL_SHARE,
    curriculum: Stages | None = None,
    use_masks: bool = True,
    init_from: Policy | str | os.PathLike[str] | None = None,
    eval_every: int | None = None,
    eval_episodes: int = _EVAL_EPISODES,
    eval_env: Any = None,
    eval_opponent: Any = None,
    target_return: float | None = None,
    keep_snapshots: bool = False,
    callbacks: Sequence[Callback] = (),
    device: str | torch.device | None = None,
    workers: int | None = None,
    ray: str | None = None,
    wandb: str | None = None,
    compile: bool | Literal["auto"] = "auto",
    deterministic_kernels: bool = False,
    checkpoint_seconds: float = _CHECKPOINT_SECONDS,
    verbose: bool = True,
) -> Policy:
    """Train a policy for `env`. What is left out comes from the run that is resumed, or else the preset or defaults.

    A setting that is given takes effect, or raises a ValueError. Ctrl-C saves the run, then raises KeyboardInterrupt.

    Args:
        env: Anything that `covey.make` takes, or an env that it made.
        algo: A name, such as ``"ppo"``, which gets the preset's settings; or settings of your own, such as
            ``covey.PPO(lr=1e-3)``, which are taken as they are. A subclass of `Algorithm`, or its place as
            ``"my/file.py:Name"``, counts as a name.
        preset: The tuned settings for `env`. ``"best"`` may give each agent its own weights or let them communicate,
            which changes how the policy is called. ``"none"`` takes the algorithm's defaults.
        steps: Env steps in total, rounded up to a whole step of the batch.
        seed: Decides the episodes, the first weights and the exploration.
        num_envs: How many envs to step together.
        out: A folder for the run. The same call with the same folder resumes it. Without it, nothing is saved.
        env_args: Keywords for `covey.make`.
        algo_args: Settings that override those of an algorithm given by name.
        policies: Maps groups or agents to the name of a policy to train, or to an opponent: ``"random"``, the
            scenario's ``"heuristic"``, a `Policy` or a run's path, which stay frozen, or a function from a `Frame` to
            actions. By default each group has a policy of its own name.
        connectors: A list of `Connector`s, or a dict of lists by policy name. They replace the preset's.
        encoder: An `nn.Module` from observations to ``[batch, feature]``, or what makes one from their
            space; or a dict of those by policy name.
        team_encoder: In place of `encoder`, one that reads a whole team at once: from `obs` and `alive`, which
            lead with ``[batch, agent]``, to ``[batch, agent, feature]``.
        critic_encoder: Like `team_encoder`, but for the critic or the mixer alone.
        sides: Lists of the groups, or agents, that are together; by default, as the env declares or its rewards
            show. A mixer joins the agents of one side, and a central critic of actions reads those of its side.
        self_play: With ``"pool"``, some games are against earlier snapshots of the policy, mostly those that still
            beat it. Each evaluation adds a snapshot and rates it, and the best weights are the highest rated.
        pool_share: The share of games that are against snapshots.
        curriculum: A function of the run's progress, from 0 to 1, and of the latest row of metrics. It gives a dict of
            the scenario's options to train with from then on, or None. Evaluations keep the options of `env_args`.
        use_masks: If false, the policy is not shown the masks. Its illegal actions reach the env, and are counted.
        init_from: A policy, or the folder of a run, whose weights to start from.
        eval_every: Evaluate after this many steps, and at the end. The best weights are kept, and returned.
        eval_episodes: How many episodes each evaluation plays.
        eval_env: Where to evaluate; by default a second env like `env`.
        eval_opponent: As `opponent` in `covey.evaluate`. In a contest that is played against itself, ``"random"``.
        target_return: Stop once an evaluation reaches this.
        keep_snapshots: Save the policy at each evaluation, as a folder under ``out/snapshots`` that `load` takes.
        callbacks: Each is called with every row of metrics and the policy. Numbers that it adds to the row are
            logged. Returning True stops the run.
        device: Where to simulate and learn; by default the CPU.
        workers: How many processes share the envs and the learning; by default 1, or all that torchrun started.
            `steps`, `num_envs` and the algorithm's batch sizes are totals over them.
        ray: The address of a Ray cluster on which to run them, or ``"auto"``. They must all be able to reach `out`.
        wandb: A Weights & Biases project to log to, as ``"project"`` or ``"entity/project"``.
        compile: Whether to compile acting, learning and a scenario's step for the CPU. ``"auto"`` does for a preset,
            and for a run of 2,000 gradient steps or more, and leaves eager what cannot be compiled. With True, a part
            of the learner that cannot be is an error.
        deterministic_kernels: Make torch use only deterministic kernels. On a CPU, it does anyway.
        checkpoint_seconds: How often to save; 0 for after every update.
        verbose: Show the settings and the progress.
    """
    request = dict(locals())
    env = request["env"] = resolve_env(env, request.pop("env_args"))
    name = env.name
    found = find_algorithm(algo)
    steps = None if steps is None else options.read("steps", steps, int, least=1)
    seed = options.read_seed(seed)
    preset = None if preset is None else options.read("preset", preset, PresetName)
    use_masks = options.read("use_masks", use_masks, bool)
    compile = options.read("compile", compile, bool | Literal["auto"])
    checkpoint_seconds = options.read("checkpoint_seconds", checkpoint_seconds, float, least=0)
    plan = {
        "init_from": None if init_from is None else str(init_from),
        "eval_every": options.read("eval_every", eval_every, int | None, least=1),
        "eval_episodes": options.read("eval_episodes", eval_episodes, int, least=1),
        "eval_opponent": references.to_data(eval_opponent),
        "target_return": options.read("target_return", target_return, float | None),
    }
    if curriculum is not None:
        if not callable(curriculum):
            raise ValueError(f"curriculum must be a function of (progress, row), got {curriculum!r}")
        plan["curriculum"] = references.named(curriculum).__name__
    pool_share = options.read("pool_share", pool_share, float, least=0, most=1)
    if self_play := options.read("self_play", self_play, Literal["pool"] | None):
        plan |= {"self_play": self_play, "pool_share": pool_share}
    if (keep_snapshots := options.read("keep_snapshots", keep_snapshots, bool)) and not (out and evaluates(plan)):
        raise ValueError("keep_snapshots needs out, and one of eval_every, target_return and self_play")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise ValueError(f"callbacks must be a list of functions of (metrics, policy), got {callbacks!r}")
    workers = options.read("workers", workers, int | None, least=1)
    wandb = options.read("wandb", wandb, str | None)
    if env.is_ready and (ray is not None or (workers or 1) > 1):
        raise ValueError("each worker makes its own envs, so give the env as `covey.make` takes it, with env_args")
    _share(num_envs, workers or 1)
    if ray is not None:
        return trained_on.remember(_on_cluster(request), env)
    with StopRequests() as stop, contextlib.ExitStack() as stack:
        again = functools.partial(_train_elsewhere, request | {"callbacks": ()})
        group, device = stack.enter_context(launch.joined(workers, device, again))
        run = Run(out) if out is not None and group.leads else None
        resumed = group.lead(lambda: run.config_to_resume() if run else None)
        choices = Choices(found, name, resumed, preset, init_from)
        env = choices.env_args(env).as_read_by(resumed)
        usual = -(-choices.num_envs[0] // group.size), -(-choices.num_envs[1] // group.size)
        own_envs = _share(num_envs, group.size)
        batch = stack.enter_context(envs.opened(env, num_envs=own_envs, usual_num_envs=usual, seed=seed, device=device))
        if resumed is None and curriculum is None:  # A curriculum may set what an option needs.
            require_effective_options(name, batch)
        if not use_masks:
            stack.enter_context(passing_illegal(batch))
        if options.read("deterministic_kernels", deterministic_kernels, bool):
            stack.enter_context(_deterministic_kernels())
        arguments, steps = envs.arguments_of(batch), steps or choices.steps
        choices.meet(batch, self_play=bool(self_play), recast=bool(policies or sides or curriculum))
        algorithm = choices.algorithm(arguments, algo_args)
        num_envs, steps_per_turn = batch.num_envs * group.size, group.lead(lambda: batch.steps_per_round)
        algorithm = choices.with_room(algorithm, steps, num_envs, steps_per_turn, group.size)
        encoders = {"encoder": encoder, "team_encoder": team_encoder, "critic_encoder": critic_encoder}
        policies, has_heuristic = opponents.for_training(policies, batch, resumed, out)
        specs = plan_policies(
            batch.groups, algorithm, policies, choices.connectors(connectors), encoders, has_heuristic=has_heuristic
        )
        if resumed is not None and resumed.sides is None and isinstance(batch, AdaptedEnv):
            keep_unmasked(batch, but=resumed.masked)
        compiled = choices.compiles(compile, algorithm, steps, num_envs, batch.device)
        if not compiled and not env.is_ready:
            batch.prefer_eager()
        stages = curriculum and stack.enter_context(contextlib.closing(Curriculum(curriculum, batch, seed)))
        if stages:
            stages.advance(0.0, {"steps": 0, "seconds": 0.0, "episodes": 0})
        batch.index_offset = group.rank * batch.num_envs
        if resumed is None and sides is None and batch.sides is None:
            uses = {"self_play": bool(self_play), "keeps_best": evaluates(plan) and eval_opponent is None}
            is_stock = is_safe_name(name) and not isinstance(batch, AdaptedEnv)
            sides = group.lead(lambda: shown_sides(batch, specs, seed, is_stock=is_stock, **uses))
        if resumed.plan.get("own_sides") if resumed else sides is not None:
            plan["own_sides"] = True
        if sides is None and resumed is not None:
            together = resumed.sides
        else:
            together = read_sides(batch.sides or [] if sides is None else sides, batch.groups)
        first = batch.reset(seed=seed)
        config = RunConfig(
            env=name,
            env_args=arguments if resumed is None else envs.without_newer_options(batch, arguments, resumed.env_args),
            steps=steps,
            seed=seed,
            num_envs=num_envs,
            workers=group.size,
            groups=batch.groups,
            masked=tuple(name for name, frame in first.items() if frame.mask is not None),
            use_masks=use_masks,
            policies=choices.with_saved_connectors(specs, connectors),
            sides=together,
            state_space=batch.state_space,
            plan=plan | choices.plan,
            facts=batch.export_metadata() if resumed is None else resumed.facts,
            compiled=compiled,
        )
        group.lead(lambda: run.require_same(config) if run else None)  # Before anything is built from it.
        check_communication(config)
        trainer = Trainer(batch, first, config, must_compile=compile is True, curriculum=stages)
        if resumed is None:
            tasks = [task for nets in trainer.critics.networks for task in nets.tasks]
            choices.require_effect(config, tasks, trainer.collector.horizon * num_envs)
            _require_effect(trainer, pool_share, out is None and checkpoint_seconds != _CHECKPOINT_SECONDS)
        if init_from is not None and not group.lead(lambda: bool(run and run.checkpoints())):
            _start_from(trainer, init_from)
        trainer.agree()
        with (
            seeds.SeparateStreams(seed, "making the eval env").in_use() if evaluates(plan) else contextlib.nullcontext()
        ):
            eval_opponent = opponents.loaded(eval_opponent)
            evaluator, arena = evaluator_for(stack, batch, trainer, eval_env, eval_opponent)
        sources = provenance(config, env, batch, eval_env, arena, eval_opponent, curriculum) if run else {}
        reporters: list[Reporter] = []
        places = group.gather(f"{batch.device} of {socket.gethostname()}")
        if options.read("verbose", verbose, bool) and group.leads:
            display = ProgressDisplay(trainer, batch.mask_sources, places, run, choices.source, choices.notes())
            reporters.append(stack.enter_context(display))
        if wandb is not None and group.leads:
            film = functools.partial(_film, trainer.policy, batch)
            reporters.append(stack.enter_context(WandbReporter(wandb, config, run, film)))
        callbacks = callbacks if group.leads else ()
        fit(
            trainer,
            run,
            evaluator,
            reporters=reporters,
            callbacks=callbacks,
            checkpoint_seconds=checkpoint_seconds,
            provenance=sources,
            stop=stop,
            keep_snapshots=keep_snapshots,
        )
    if evaluator is not None and (best := best_weights(evaluator.state()))[0]:
        trainer.mapping.load_weights(*best)
    return trained_on.remember(trainer.policy, env)


def _require_effect(trainer: Trainer, pool_share: float, saves_nothing: bool) -> None:
    """Refuse a keyword that would do nothing. `saves_nothing` is true for `checkpoint_seconds` without `out`."""
    config, plan = trainer.config, trainer.config.plan
    needs = {
        ("pool_share", "self_play='pool'"): pool_share != _POOL_SHARE and "self_play" not in plan,
        ("eval_episodes", "eval_every"): plan["eval_episodes"] != _EVAL_EPISODES and not evaluates(plan),
        ("checkpoint_seconds", "out"): saves_nothing,
        ("use_masks", "action masks"): not (config.use_masks or config.masked or trainer.masked_by_connectors),
    }
    for (name, need), is_idle in needs.items():
        if is_idle:
            raise PairingError(f"{name} has no effect without {need}. Change that, or leave {name} out")


def _on_cluster(request: dict[str, Any]) -> Policy:
    if request["out"] is None:
        raise ValueError("ray needs out: a folder that every machine of the cluster can reach, to restart from")
    address = options.read("ray", request["ray"], str)
    workers = options.read("workers", request["workers"] or 1, int)
    out = Run(request["out"]).path.resolve()
    request = request | {"ray": None, "workers": workers, "out": out}
    job = functools.partial(_train_elsewhere, request)
    config, weights, critics = cluster.run(job, address, workers, request["device"], out.parent)
    (mapping := PolicyMapping(config, torch.device("cpu"))).load_weights(weights, critics)
    return Policy(mapping)


def _train_elsewhere(request: dict[str, Any]) -> tuple[RunConfig, Tensors, Tensors]:
    mapping = mapping_of(train(**request))
    weights, critics = nested.apply(torch.Tensor.cpu, (mapping.weights(), mapping.critic_weights()))
    return mapping.config, weights, critics


def _share(num_envs: Any, workers: int) -> int | None:
    """One worker's part of `num_envs`."""
    total: int | None = options.read("num_envs", num_envs, int | None, least=1)
    if total and total % workers:
        raise ValueError(f"num_envs must be a multiple of workers={workers}, got {total}")
    return total and total // workers


def _film(policy: Policy, batch: Env, out: Path) -> None:
    with seeds.SeparateStreams(0, "film").in_use():
        record(policy, resolve_env(batch).independent(), out=out, steps=_FILMED_STEPS, size=_FILMED_PIXELS)


def _start_from(trainer: Trainer, source: Policy | str | os.PathLike[str]) -> None:
    if isinstance(source, Policy):
        mapping = mapping_of(source)
        trainer.start_from(mapping.config, mapping.weights(), mapping.critic_weights())
        return
    weights, critics = best_weights(saved := (run := Run(source)).read_weights())
    trainer.start_from(run.config(), weights, critics or nested.under("training", saved))


@contextlib.contextmanager
def _deterministic_kernels() -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Without it, cuBLAS has no such kernels.
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)

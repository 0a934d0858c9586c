"""`train`."""

import contextlib
import functools
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from covey.adapters.env import AdaptedEnv
from covey.algos import Algorithm
from covey.api import envs, opponents, trained_on
from covey.api.choices import Choices
from covey.api.env_resolution import ResolvedEnv, is_safe_name
from covey.api.evaluator_setup import evaluates, evaluator_for
from covey.api.idle_options import require_effective_options, require_effective_settings
from covey.api.inferred_sides import shown_sides
from covey.api.progress import ProgressDisplay
from covey.api.provenance import provenance
from covey.api.tracking import WandbReporter
from covey.api.train_options import TrainOptions, resolve_keywords
from covey.core.env import Env, passing_illegal
from covey.core.sides import Sides, read_sides
from covey.parallel import cluster, launch, process_group
from covey.policy.config import RunConfig
from covey.policy.facade import Policy, mapping_of
from covey.policy.mapping import PolicyMapping
from covey.policy.sides import check_communication
from covey.policy.specs import PolicySpec
from covey.training.checkpointer import Checkpointer
from covey.training.curriculum import Curriculum, Stages
from covey.training.loop import Callback, Reporter, fit
from covey.training.periodic_evaluation import best_weights
from covey.training.run import Run
from covey.training.stopping import StopRequests
from covey.training.trainer import Trainer
from covey.util import nested, seeds
from covey.util.nested import Tensors
from covey.util.torch_mode import standard_mode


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
    pool_share: float = TrainOptions.pool_share,
    curriculum: Stages | None = None,
    use_masks: bool = True,
    init_from: Policy | str | os.PathLike[str] | None = None,
    eval_every: int | None = None,
    eval_episodes: int = TrainOptions.eval_episodes,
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
    checkpoint_seconds: float = TrainOptions.checkpoint_seconds,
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
            actions. Or to a list of those, one of which is drawn for each episode. By default each group has a policy
            of its own name.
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
    return train_with(*resolve_keywords(locals()))


@standard_mode(gradients=True)
def train_with(env: ResolvedEnv, given: TrainOptions, peers: int = 1) -> Policy:
    """`train`, from its two records. Each worker of a run makes this call. `peers` is as for `Choices`."""
    if env.is_ready and (given.ray is not None or (given.workers or 1) > 1):
        raise ValueError("each worker makes its own envs, so give the env as `covey.make` takes it, with env_args")
    if given.ray is not None:
        return trained_on.remember(_on_cluster(env, given, given.ray), env)
    with StopRequests() as stop, contextlib.ExitStack() as stack:
        again = functools.partial(_train_elsewhere, env, replace(given, callbacks=()))
        group, device = stack.enter_context(launch.joined(given.workers, given.device, again))
        run = Run(given.out) if given.out is not None and group.leads else None
        choices = Choices(env, given, group.lead(lambda: run.config_to_resume() if run else None), peers)
        batch = stack.enter_context(opened_to_train(choices, device))
        checkpointer, _ = prepare_run(stack, choices, batch, run)
        trainer, reporters = checkpointer.trainer, list[Reporter]()
        devices = group.gather(f"{batch.device} of {socket.gethostname()}")
        if given.verbose and group.leads:
            display = ProgressDisplay(trainer, devices, run, choices.source, choices.notes())
            reporters.append(stack.enter_context(display))
        if given.wandb is not None and group.leads:
            reporters.append(stack.enter_context(WandbReporter(given.wandb, trainer, run)))
        fit(checkpointer, stop, reporters, given.callbacks if group.leads else ())
    return trained_policy(checkpointer, choices)


def opened_to_train(choices: Choices, device: Any) -> contextlib.AbstractContextManager[Env]:
    """This worker's share of the envs."""
    given, workers = choices.given, process_group.current().size
    usual = -(-choices.num_envs[0] // workers), -(-choices.num_envs[1] // workers)
    env, own = choices.env.as_read_by(choices.resumed), given.envs_per_worker(workers)
    return envs.opened(env, num_envs=own, usual_num_envs=usual, seed=given.seed, device=device)


def prepare_run(
    stack: contextlib.ExitStack, choices: Choices, batch: Env, run: Run | None, arena: Env | None = None
) -> tuple[Checkpointer, Env | None]:
    """All that `fit` needs; and the env in which it evaluates, which is the `arena` if that is given."""
    given, trainer = choices.given, _trainer(stack, choices, batch, run)
    streams = seeds.SeparateStreams(given.seed, "making the eval env")
    with streams.in_use() if evaluates(given.plan) else contextlib.nullcontext():
        opponent = opponents.loaded(given.eval_opponent)
        evaluator, arena = evaluator_for(stack, batch, trainer, given.eval_env if arena is None else arena, opponent)
    env = choices.env.as_read_by(choices.resumed)
    sources = provenance(trainer.config, env, batch, given.eval_env, arena, opponent, given.curriculum) if run else {}
    return Checkpointer(trainer, evaluator, run, sources, given.checkpoint_seconds, given.keep_snapshots), arena


def trained_policy(checkpointer: Checkpointer, choices: Choices) -> Policy:
    """With its best weights, if it was evaluated."""
    trainer, evaluator = checkpointer.trainer, checkpointer.evaluator
    if evaluator is not None and (best := best_weights(evaluator.state()))[0]:
        trainer.mapping.load_weights(*best)
    return trained_on.remember(trainer.policy, choices.env.as_read_by(choices.resumed))


def _trainer(stack: contextlib.ExitStack, choices: Choices, env: Env, run: Run | None) -> Trainer:
    """With its first weights. `stack` undoes what is done to `env` and to torch."""
    given, resumed, group = choices.given, choices.resumed, process_group.current()
    if resumed is None and given.curriculum is None:  # A curriculum may set what an option needs.
        require_effective_options(choices.env.name, env)
    if not given.use_masks:
        stack.enter_context(passing_illegal(env))
    if given.deterministic_kernels:
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Without it, cuBLAS has no such kernels.
        torch.set_deterministic_debug_mode("error")
    algorithm, num_envs = choices.algorithm(env), env.num_envs * group.size
    algorithm = choices.with_room(algorithm, num_envs, group.lead(lambda: env.steps_per_round), group.size)
    specs = choices.policies(env, algorithm, *opponents.for_training(given.policies, env, resumed, given.out))
    compiled = choices.compiles(algorithm, num_envs, env.device)
    if not compiled and not choices.env.is_ready:
        env.prefer_eager()
    curriculum = None
    if (stages := choices.curriculum()) is not None:
        curriculum = stack.enter_context(contextlib.closing(Curriculum(stages, env, given.seed)))
        curriculum.advance(0.0, {"steps": 0, "seconds": 0.0, "episodes": 0})
    env.index_offset = group.rank * env.num_envs
    sides, plan = _sides(choices, env, specs)
    config = choices.config(
        env,
        first := env.reset(seed=given.seed),
        given.plan | plan,
        steps=choices.steps,
        num_envs=num_envs,
        workers=group.size,
        policies=specs,
        sides=sides,
        state_space=env.state_space,
        compiled=compiled,
    )
    group.lead(lambda: run.require_same(config) if run else None)  # Before anything is built from it.
    check_communication(config)
    trainer = Trainer(env, first, config, must_compile=given.compile is True, curriculum=curriculum)
    if resumed is None:
        require_effective_settings(choices, trainer)
    if given.init_from is not None and not group.lead(lambda: bool(run and run.checkpoints())):
        _start_from(trainer, given.init_from)
    trainer.agree()
    return trainer


def _sides(choices: Choices, env: Env, specs: Mapping[str, PolicySpec]) -> tuple[Sides, dict[str, bool]]:
    """The run's sides; and for its plan, whether they are its own rather than the env's."""
    given, resumed, sides = choices.given, choices.resumed, choices.given.sides
    if resumed is None and sides is None and env.sides is None:
        uses = {"self_play": bool(given.self_play), "keeps_best": evaluates(given.plan) and given.eval_opponent is None}
        is_stock = is_safe_name(choices.env.name) and not isinstance(env, AdaptedEnv)
        sides = process_group.current().lead(lambda: shown_sides(env, specs, given.seed, is_stock=is_stock, **uses))
    plan = {"own_sides": True} if (resumed.plan.get("own_sides") if resumed else sides is not None) else {}
    if sides is None and resumed is not None:
        return resumed.sides, plan
    return read_sides(env.sides or [] if sides is None else sides, env.groups), plan


def _on_cluster(env: ResolvedEnv, given: TrainOptions, address: str) -> Policy:
    if given.out is None:
        raise ValueError("ray needs out: a folder that every machine of the cluster can reach, to restart from")
    out, workers = Run(given.out).path.resolve(), given.workers or 1
    job = functools.partial(_train_elsewhere, env, replace(given, ray=None, workers=workers, out=out))
    config, weights, critics = cluster.run(job, address, workers, given.device, out.parent)
    (mapping := PolicyMapping(config, torch.device("cpu"))).load_weights(weights, critics)
    return Policy(mapping)


def _train_elsewhere(env: ResolvedEnv, given: TrainOptions) -> tuple[RunConfig, Tensors, Tensors]:
    mapping = mapping_of(train_with(env, given))
    weights, critics = nested.apply(torch.Tensor.cpu, (mapping.weights(), mapping.critic_weights()))
    return mapping.config, weights, critics


def _start_from(trainer: Trainer, source: Policy | str | os.PathLike[str]) -> None:
    if isinstance(source, Policy):
        mapping = mapping_of(source)
        trainer.start_from(mapping.config, mapping.weights(), mapping.critic_weights())
        return
    weights, critics = best_weights(saved := (run := Run(source)).read_weights())
    trainer.start_from(run.config(), weights, critics or nested.under("training", saved))

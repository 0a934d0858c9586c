"""The state of a training run, and one round of it: collect, then learn. Every algorithm goes through here."""

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from covey.algos import Algorithm, settings
from covey.algos.compilation import Compilation
from covey.algos.learner import Learner
from covey.core.env import Env
from covey.core.step import Step
from covey.parallel import process_group
from covey.parallel.pooling import pooling
from covey.policy.assignment import origin_of
from covey.policy.config import RunConfig
from covey.policy.critics import Critics
from covey.policy.facade import Policy
from covey.policy.mapping import PolicyMapping
from covey.policy.module import load_module
from covey.policy.sides import plan_learners
from covey.training.collector import Collector
from covey.training.curriculum import Curriculum
from covey.training.round import Round
from covey.training.storage import ReplayStorage
from covey.util import members, nested, seeds
from covey.util.moments import Moments
from covey.util.nested import Tensors
from covey.util.resources import checking_tensors
from covey.util.tensor_files import Stream


class Trainer:
    def __init__(
        self,
        env: Env,
        first: Step,
        config: RunConfig,
        *,
        must_compile: bool = False,
        instead: Algorithm | None = None,
        curriculum: Curriculum | None = None,
    ) -> None:
        """An algorithm that is given `instead` trains the actors, which the run's own has still built."""
        self.config, self.group, self.steps = config, process_group.current(), 0
        self.algorithm = settings.share_of(instead or config.algo, config.workers)
        with checking_tensors():
            self.mapping = mapping = PolicyMapping(config, env.device)
        self.policy = Policy(mapping)
        self.env, self.curriculum = env, curriculum
        self._generator = seeds.generator(config.seed, self._own("learning"), env.device)
        playing = mapping.fork(config.seed)  # The policy's own memories stay the user's.
        observer = playing.observer(env.state_space)
        seen, views = observer.observe(first, playing.all_runners)
        self.masked_by_connectors = [runner.group.name for runner, view in views.items() if view.own_mask]
        """The groups whose masks a connector makes or changes."""
        masked = {name: tuple(m is not None for m in observer.heads[name].masks(seen[name].mask)) for name in seen}
        with checking_tensors():
            self.critics = Critics(config, self.algorithm, mapping.learning, observer, self._generator, masked)
        mapping.use_critics(self.critics)
        self._own_code = bool(config.own_code())
        how = {"enabled": config.compiled, "strict": must_compile, "own_code": self._own_code}
        self.compilation = Compilation(self.algorithm, self.critics.networks, device=env.device, **how)
        self.collector = Collector(env, first, playing, self.critics, self.compilation)
        owners = [observer.pipelines]
        self.learners = [Learner(self.algorithm, nets, self.compilation, owners) for nets in self.critics.networks]
        self.figures: list[dict[str, float]] = [{}]
        """Of the latest update, for each member of a batch of runs."""
        self.can_save = True
        """False in the middle of a round, unless it is only playing episodes that resuming would drop anyway."""
        trained = [part for owner in (*mapping.learning.values(), self.critics) for part in owner.modules()]
        self._moments = [part for part in dict.fromkeys(trained) if isinstance(part, Moments)]
        self.round = Round(self.compilation, self.collector, self.learners, self._moments)

    @property
    def finished(self) -> bool:
        return self.steps >= self.config.steps

    def start_from(self, source: RunConfig, weights: Tensors, critics: Tensors) -> None:
        """Take the weights of another run, and those of its critics that fit."""
        names = [name for name, spec in source.policies.items() if spec.algo]
        origins = {name: origin_of(name, self.config.policies[name], source) for name in self.mapping.learning}
        for name, module in self.mapping.learning.items():
            try:
                saved = nested.under(str(names.index(origins[name])), weights, ".")
                module.start_from(saved, source.policies[origins[name]])
            except ValueError as error:
                raise ValueError(f"init_from needs the same spaces, connectors and layers: {error}") from None
        theirs = [plan.policies for plan in plan_learners(source, joint=self.algorithm.joint)]
        for nets in self.critics.networks:
            if (origin := [origins[name] for name in nets.names]) in theirs:
                saved = nested.under(f"learners.{theirs.index(origin)}", critics, ".")
                _load_if_fitting(nets, saved, but=("actors.", "visits."))  # To a new run, all is novel.
        # The opponents' moments belong to the run that met them.
        _load_if_fitting(self.critics.observer, nested.under("observer", critics, "."), but="opponents.")
        for learner in self.learners:
            learner.adopt_weights()

    def agree(self) -> None:
        """Take the first worker's weights. A user's own module may have been drawn anew in each process."""
        if self.group.size > 1:
            self.load_weights(self.group.lead(lambda: nested.apply(Tensor.cpu, self.weights())))

    def advance(self, intervals: Sequence[int] = ()) -> None:
        """Collect a round of steps, or as many as are left, and learn.

        The update's figures are worked out if the run then ends, or has passed a multiple of one of the `intervals`.
        """
        before, config = self.steps, self.config
        self.compilation.advance(self.steps, config.steps, config.num_envs)
        with pooling(self._moments, self.group):
            turns = min(self.collector.horizon, -((self.steps - config.steps) // config.num_envs))
            self.can_save = not self.env.has_snapshots
            self.round.play(turns, first=not self.steps)
            self.can_save = False
            self.steps += turns * config.num_envs
            report = self.finished or any(self.steps // each > before // each for each in intervals)
            self.figures = self.round.learn(self._seeded, report=report)
        self.can_save = True

    def metrics(self) -> dict[str, float | None]:
        """Means over the recent episodes (None before the first one ends), and the latest update's figures."""
        stage = {} if self.curriculum is None else self.curriculum.figures()
        return self.collector.recent.metrics(self.group) | self.figures[0] | stage

    def weights(self) -> Tensors:
        """What `restore` needs that every worker has alike."""
        optimizers = [learner.state() for learner in self.learners]
        parts = {"policy": self.mapping.weights(), "training": self.critics.weights(), "optimizers": optimizers}
        return nested.flatten(parts)

    def require_sound(self) -> None:
        """So that a good checkpoint is never replaced by one that could not go on."""
        for name, tensor in self.weights().items():
            if tensor.is_floating_point() and not tensor.isfinite().all():
                raise FloatingPointError(f"{name} has overflowed. Check the env for huge observations and rewards")

    def state(self) -> Tensors:
        """The rest, which is this worker's own. The replay buffer is not copied."""
        own = {"generator": self._generator.get_state()} | self.compilation.state(self.steps // self.config.num_envs)
        return nested.flatten(self.collector.state() | own) | self.host_state()

    def host_state(self) -> Tensors:
        """The part of its `state` that does not lie in tensors."""
        counters = torch.tensor([self.steps, self.collector.recent.count, self.env.illegal_actions])
        own = {"counters": counters, "recent": self.collector.recent.state()}
        return nested.flatten(own | ({} if self.curriculum is None else {"curriculum": self.curriculum.state()}))

    def place_for(self, name: str, saved: Stream) -> Tensor:
        """Where to read a part of what `restore` takes. The replay buffer goes straight to where it belongs."""
        storage = self.collector.storage
        rings = nested.flatten({"replay": storage.replay.rings()}) if isinstance(storage, ReplayStorage) else {}
        if name not in rings:
            return saved.empty()
        if not saved.shape or (rows := rings[name][: saved.shape[0]]).shape != saved.shape:
            raise ValueError(f"the saved {name!r}, of shape {list(saved.shape)}, does not fit the replay buffer")
        return rows if rows.dtype == saved.dtype and rows.is_contiguous() else saved.empty()

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self.load_weights(saved)
        self.steps, self.collector.recent.count, self.env.illegal_actions = saved["counters"].tolist()
        self.compilation.restore(nested.under("eager", saved), nested.under("retraces", saved))
        if self.curriculum is not None:
            self.curriculum.restore(saved["curriculum"])
        seed = members.mapped(seeds.derived, self.config.seed, "resuming", self.steps)
        self.collector.restore(saved, seed if self.steps else None)
        if members.value_for(0, saved["generator"]).shape == members.value_for(0, self._generator.get_state()).shape:
            with members.current().paused():
                self._generator.set_state(members.mapped(torch.clone, saved["generator"]))
        else:  # It was saved on another kind of device.
            self._generator.manual_seed(self._generator.initial_seed() ^ self.steps)

    def load_weights(self, saved: Mapping[str, Tensor]) -> None:
        """What `weights` gave."""
        load_module(self.mapping.all_modules, nested.under("policy", saved))
        self.critics.load_weights(nested.under("training", saved))
        for i, learner in enumerate(self.learners):
            learner.restore(nested.under(f"optimizers/{i}", saved))

    def _seeded(self, part: str) -> contextlib.AbstractContextManager[None]:
        """The user's own code may draw from the global generator, which threads have to take turns with."""
        if not self._own_code:
            return contextlib.nullcontext()
        return seeds.initializing(self.config.seed, self._own(f"{part} {self.steps}"))

    def _own(self, purpose: str) -> str:
        """The name of this worker's random stream for that `purpose`."""
        return purpose if self.group.leads else f"{purpose} {self.group.rank}"


def _load_if_fitting(module: nn.Module, saved: Tensors, *, but: str | tuple[str, ...]) -> None:
    """All of its trained weights and its buffers, or none."""
    fixed = {name for name, weight in module.named_parameters() if not weight.requires_grad}
    ours, theirs = (
        {name: value for name, value in each.items() if name not in fixed and not name.startswith(but)}
        for each in (module.state_dict(), saved)
    )
    if {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}:
        module.load_state_dict(theirs, strict=False)

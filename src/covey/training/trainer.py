"""The state of a training run, and one round of it: play, then learn. Every algorithm goes through here."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from covey.algos.base import Inputs, Outcome
from covey.connectors import Flow, NormalizeObs
from covey.core import moments, nested, seeds, spaces
from covey.core.env import Env
from covey.core.nested import Nested, Tensors
from covey.core.step import Frame, Step
from covey.parallel import process_group
from covey.parallel.pooling import pooling
from covey.training.config import RunConfig
from covey.training.episodes import Episodes, join, learning_agents
from covey.training.pilot import Pilot, Seat, View, gather
from covey.training.policy import Policy, load_module, require_finite

_RECENT_EPISODES = 100  # The logged means cover this many episodes, or one per env if that is more.


class Trainer:
    def __init__(self, env: Env, first: Step, config: RunConfig) -> None:
        self.config = config
        self.crew = process_group.current()
        self._algo = config.algo.shared_by(config.workers)
        self.policy = Policy(config, env.device)
        self.steps = 0
        self._env = env
        self._step = first
        self._groups = self.policy._fork(config.seed)._seats  # The policy's own memories stay the user's.
        self._seats = [seat for seats in self._groups.values() for seat in seats]
        self._pilots = {name: pilot for name, pilot in self.policy._pilots.items() if pilot.role.learns}
        self._teams = {name: [s for s in self._seats if s.player is pilot] for name, pilot in self._pilots.items()}
        self._generator = seeds.generator(config.seed, self._own("learning"), env.device)
        self._episodes = Episodes(first, learning_agents(self.policy))
        acting = sum(int(frame.acting[0].sum()) for frame in first.values())
        self._round = self.crew.lead(lambda: max(1, sum(group.size for group in env.groups.values()) // max(acting, 1)))
        """How many steps give every agent a turn. A learner's horizon counts these rounds."""
        self._episode_count = 0
        self._recent: Tensors = {}
        self._kept_episodes = max(-(-_RECENT_EPISODES // config.workers), env.num_envs)
        self._losses: dict[str, float] = {}
        self._modules = nn.ModuleDict()
        if env.state_space is not None and config.algo.centralized and config.algo.normalize_obs:
            self._modules["state"] = normalizer = NormalizeObs()
            normalizer.observation_space(env.state_space, env.state_space)
            normalizer.to(env.device)
        with seeds.initializing(config.seed, "learners"):
            self._learners = {
                name: self._algo.learner(self._pilots[name].task, self._pilots[name].actor, inputs, self._generator)
                for name, inputs in self._see(first)[0].items()
            }
        self._modules["learners"] = nn.ModuleList(self._learners.values()).eval()
        everything = (*self.policy._modules.modules(), *self._modules.modules())
        opponents = {
            part for pilot in self.policy._pilots.values() if not pilot.role.learns for part in pilot.modules()
        }
        self._moments = [part for part in everything if isinstance(part, moments.Moments) and part not in opponents]

    @property
    def finished(self) -> bool:
        return self.steps >= self.config.steps

    def masked_by_connectors(self) -> list[str]:
        """The groups whose masks a connector makes or changes."""
        return [seat.group.name for seat, view in self._see(self._step)[1].items() if view.own_mask]

    def start_from(self, saved: Mapping[str, Tensor], names: Sequence[str]) -> None:
        """Take the weights of another run, whose pilots are `names`, and its critics where they fit."""
        for name, pilot in self._pilots.items():
            if name not in names and len(names) > 1:
                raise ValueError(f"init_from has no policy {name!r}, only {list(names)}")
            try:
                load_module(pilot, nested.under(f"policy/{names.index(name) if name in names else 0}", saved, "."))
            except ValueError as error:
                raise ValueError(f"init_from needs the same spaces, connectors and layers: {error}") from None
        fixed = {name for name, weight in self._modules.named_parameters() if not weight.requires_grad}
        ours, theirs = (
            {name: value for name, value in each.items() if ".optimizer." not in name and name not in fixed}
            for each in (self._modules.state_dict(), nested.under("training", saved))
        )
        if {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}:
            self._modules.load_state_dict(theirs, strict=False)
        for learner in self._learners.values():
            learner.adopt_weights()

    def agree(self) -> None:
        """Take the first worker's weights. A user's own module may have been drawn anew in each process."""
        if self.crew.size > 1:
            self._load_weights(self.crew.lead(lambda: _on_cpu(self.weights())))

    def advance(self) -> None:
        """Play until the learners want to update, or the steps are spent, and update."""
        progress = self.steps / self.config.steps
        with pooling(self._moments, self.crew):
            for _ in range(self._round * min(learner.horizon for learner in self._learners.values())):
                self._play()
                if self.finished:
                    break
            # A user's layers may draw from the global generator, as dropout does.
            with torch.enable_grad(), seeds.initializing(self.config.seed, self._own(f"update {self.steps}")):
                self._losses = {
                    f"{name}/{key}": value
                    for name, inputs in self._see(self._step)[0].items()
                    for key, value in self._learners[name].update(inputs, progress).items()
                }

    def metrics(self) -> dict[str, float | None]:
        """Means over the recent episodes (None before the first one ends), and the latest update's figures."""
        own = _on_cpu(self._recent), self._episode_count, self._env.illegal_actions
        recent, episodes, illegal = zip(*self.crew.gather(own), strict=True)
        finished: Tensors = functools.reduce(join, filter(None, recent), {})
        means = {key: rows.mean().item() for key, rows in finished.items()}
        headline = {"return_mean": means.pop("return", None), "length_mean": means.pop("length", None)}
        if "success" in means:
            headline["success_rate"] = means.pop("success")
        return {"episodes": sum(episodes), "illegal_actions": sum(illegal), **headline, **means, **self._losses}

    def weights(self) -> Tensors:
        """What `restore` needs that every worker has alike."""
        return nested.flatten({"policy": self.policy._modules.state_dict(), "training": self._modules.state_dict()})

    def require_sound(self) -> None:
        """So that a good checkpoint is never replaced by one that could not go on."""
        for name, tensor in self.weights().items():
            if tensor.is_floating_point() and not tensor.isfinite().all():
                raise FloatingPointError(f"{name} has overflowed. Check the env for huge observations and rewards")

    def state(self) -> Tensors:
        """The rest, which is this worker's own. It then continues bit for bit, if the env can take snapshots."""
        parts: dict[str, Nested] = {
            "experience": [learner.experience() for learner in self._learners.values()],
            "recent": self._recent,
            "counters": torch.tensor([self.steps, self._episode_count, self._env.illegal_actions]),
            "generator": self._generator.get_state(),
        }
        if self._env.has_snapshots:
            memories = [seat.memory for seat in self._seats]
            parts |= {"env": self._env.snapshot(), "episodes": self._episodes.totals, "memory": memories}
        return _on_cpu(nested.flatten(parts))

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        def part(name: str) -> Tensors:
            return {key: value.to(self._env.device, copy=True) for key, value in nested.under(name, saved).items()}

        self._load_weights(saved)
        for i, learner in enumerate(self._learners.values()):
            learner.recall(nested.under(f"experience/{i}", saved), same_episodes=self._env.has_snapshots)
        self._recent = part("recent")
        self.steps, self._episode_count, self._env.illegal_actions = saved["counters"].tolist()
        if self._env.has_snapshots:
            self._step = self._env.restore(nested.under("env", saved))
            self._episodes.totals = part("episodes")
            for i, seat in enumerate(self._seats):
                seat.memory = part(f"memory/{i}")
        elif self.steps:  # Its episodes are lost. Begin new ones, rather than the first ones again.
            self._step = self._env.reset(seed=self.config.seed ^ self.steps)
            self._episodes = Episodes(self._step, learning_agents(self.policy))
        if saved["generator"].shape == self._generator.get_state().shape:
            self._generator.set_state(saved["generator"].clone())
        else:  # It was saved on another kind of device.
            self._generator.manual_seed(self._generator.initial_seed() ^ self.steps)

    def _load_weights(self, saved: Mapping[str, Tensor]) -> None:
        load_module(self.policy._modules, nested.under("policy", saved))
        load_module(self._modules, nested.under("training", saved))

    @torch.no_grad()
    def _play(self) -> None:
        for name, frame in self._step.items():
            require_finite(frame.obs, f"group {name!r}: obs")
        inputs, views = self._see(self._step, training=True)
        replies: dict[Seat, Nested] = {}
        for name, seats in self._teams.items():
            chosen = self._learners[name].act(inputs[name])
            for seat, (values, memory) in zip(seats, _split(chosen, [views[seat] for seat in seats]), strict=True):
                replies[seat] = seat.reply(views[seat], values, memory)
        for seat in self._seats:
            if seat not in replies:  # An opponent that always played alike would be too easy to exploit.
                replies[seat] = seat.play(_frame(seat, self._step), self._generator, deterministic=False)
        actions = {name: gather(seats, [replies[seat] for seat in seats]) for name, seats in self._groups.items()}
        self._step = step = self._env.step(actions)
        self.steps += self.config.num_envs

        for name, frame in step.items():
            require_finite(frame.reward, f"group {name!r}: reward")
        frames = {seat: _frame(seat, step) for seat in self._seats}
        for seat, frame in frames.items():
            seat.earn(frame)
        wanted = any(f.truncated.any() or (self._algo.replays and f.terminated.any()) for f in step.values())
        for name, last in (step.final or step).items() if wanted else ():
            require_finite(last.obs, f"group {name!r}: the last obs of a truncated life", step[name].truncated)
        final = self._see(step.final or step)[0] if wanted else {}  # It reads the memories before they clear.
        for name, seats in self._teams.items():
            reward, terminated, cut = _join(
                [(frames[s].reward, frames[s].terminated, frames[s].truncated) for s in seats]
            )
            self._learners[name].record(Outcome(reward, terminated, cut, final.get(name)))
        for seat, frame in frames.items():
            if seat.memory and (ended := frame.terminated | frame.truncated).any():
                seat.forget(ended)
        if (finished := self._episodes.add(step)) is not None:
            self._episode_count += len(finished["return"])
            self._recent = join(self._recent, finished, keep=self._kept_episodes)

    def _own(self, purpose: str) -> str:
        """The name of this worker's random stream for that `purpose`."""
        return purpose if self.crew.leads else f"{purpose} {self.crew.rank}"

    def _see(self, step: Step, *, training: bool = False) -> tuple[dict[str, Inputs], dict[Seat, View]]:
        """Each learner's inputs, and the views of the seats that make them up."""
        inputs, views = {}, {}
        for name, seats in self._teams.items():
            parts = []
            for seat in seats:
                frame = _frame(seat, step)
                flow, memory, _, source = views[seat] = seat.see(frame, training=training, masked=self.config.use_masks)
                seen = flow.obs, flow.mask, frame.alive, frame.acting, memory.get("actor"), flow.extras
                parts.append(Inputs(*seen, source=source if self._algo.replays else None))
            inputs[name] = _join(parts)
        if self._algo.centralized:
            rest = self._rest(step, inputs, training)
            inputs = {name: own._replace(state=rest.get(name)) for name, own in inputs.items()}
        return inputs, views

    def _rest(self, step: Step, inputs: Mapping[str, Inputs], training: bool) -> dict[str, Tensor]:
        """For each central critic, ``[env, feature]``: the env's state, or else what the other learners see."""
        if (space := self._env.state_space) is not None:
            flow = Flow(obs=step.state, mask=None, acting=torch.ones_like(step.done), training=training)
            if isinstance(normalizer := self._modules._modules.get("state"), NormalizeObs):
                normalizer.to_policy(flow)
            return dict.fromkeys(inputs, spaces.features(space, flow.obs))
        if len(inputs) == 1:
            return {}
        seen = {name: _features(self._pilots[name], own) for name, own in inputs.items()}
        return {name: torch.cat([seen[other] for other in seen if other != name], 1) for name in seen}


def _on_cpu(tensors: Tensors) -> Tensors:
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def _frame(seat: Seat, step: Step) -> Frame:
    return seat.share_of(step.frames[seat.group.name])


def _features(pilot: Pilot, inputs: Inputs) -> Tensor:
    return (spaces.features(pilot.task.observation_space, inputs.obs) * inputs.alive[..., None]).flatten(1)


def _join(parts: Sequence[Nested]) -> Nested:
    """A learner's agents are those of its seats, side by side."""
    if len(parts) == 1:
        return parts[0]
    try:
        return nested.apply(lambda *each: torch.cat(each, 1), *parts)
    except (ValueError, TypeError):
        raise ValueError("groups that share a policy must all have masks, or all have none") from None


def _split(value: Nested, views: Sequence[View]) -> list[Nested]:
    if len(views) == 1:
        return [value]
    sizes = [view.flow.acting.shape[1] for view in views]
    return [nested.apply(lambda x, i=i: x.split(sizes, 1)[i], value) for i in range(len(views))]

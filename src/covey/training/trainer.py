"""The state of a training run, and one round of it: play, then learn. Every algorithm goes through here."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from covey.algos.base import Inputs, Outcome
from covey.connectors.normalize import NormalizeObs
from covey.core import nested, spaces
from covey.core.env import Env
from covey.core.nested import Tensors
from covey.core.step import Step
from covey.training import seeds
from covey.training.config import RunConfig
from covey.training.episodes import Episodes, join
from covey.training.policy import Policy, require_finite

_RECENT_EPISODES = 100  # The logged means cover this many episodes, or one per env if that is more.


class Trainer:
    def __init__(self, env: Env, first: Step, config: RunConfig) -> None:
        self.config = config
        self.policy = Policy(config, env.device)
        self.steps = 0
        self._env = env
        self._step = first
        self._pilots = self.policy._pilots
        self._generator = seeds.generator(config.seed, "learning", env.device)
        self._episodes = Episodes(first)
        self._episode_count = 0
        self._recent: Tensors = {}
        self._losses: dict[str, float] = {}
        self._modules = nn.ModuleDict()
        if env.state_space is not None and config.algo.centralized and config.algo.normalize_obs:
            self._modules["state"] = NormalizeObs(env.state_space).to(env.device)
        with seeds.initializing(config.seed, "learners"):
            self._learners = {
                name: config.algo.learner(self._pilots[name].task, self._pilots[name].actor, inputs, self._generator)
                for name, inputs in self._see(first).items()
            }
        self._modules["learners"] = nn.ModuleList(self._learners.values())

    @property
    def finished(self) -> bool:
        return self.steps >= self.config.steps

    def advance(self) -> None:
        """Play until the learners want to update, or the steps are spent, and update."""
        progress = self.steps / self.config.steps
        for _ in range(min(learner.horizon for learner in self._learners.values())):
            self._play()
            if self.finished:
                break
        with torch.enable_grad():
            self._losses = {
                f"{name}/{key}": value
                for name, inputs in self._see(self._step).items()
                for key, value in self._learners[name].update(inputs, progress).items()
            }

    def metrics(self) -> dict[str, float | None]:
        """Means over the recent episodes (None before the first one ends), and the latest update's figures."""
        means = {key: rows.mean().item() for key, rows in self._recent.items()}
        headline = {"return_mean": means.pop("return", None), "length_mean": means.pop("length", None)}
        if "success" in means:
            headline["success_rate"] = means.pop("success")
        return {"episodes": self._episode_count, **headline, **means, **self._losses}

    def state(self) -> Tensors:
        """Everything that `restore` needs to continue bit for bit."""
        parts = {
            "policy": self.policy._modules.state_dict(),
            "training": self._modules.state_dict(),
            "env": self._env.snapshot(),
            "episodes": self._episodes.totals,
            "recent": self._recent,
        }
        counters = torch.tensor([self.steps, self._episode_count])
        return nested.flatten(parts | {"counters": counters, "generator": self._generator.get_state()})

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        load_module(self.policy._modules, nested.under("policy", saved))
        load_module(self._modules, nested.under("training", saved))
        self._step = self._env.restore(nested.under("env", saved))
        self._episodes.totals, self._recent = (
            {key: value.to(self._env.device, copy=True) for key, value in nested.under(part, saved).items()}
            for part in ("episodes", "recent")
        )
        self.steps, self._episode_count = saved["counters"].tolist()
        if saved["generator"].shape == self._generator.get_state().shape:
            self._generator.set_state(saved["generator"].clone())
        else:  # It was saved on another kind of device.
            self._generator.manual_seed(self._generator.initial_seed() ^ self.steps)

    @torch.no_grad()
    def _play(self) -> None:
        for name, frame in self._step.items():
            require_finite(frame.obs, f"group {name!r}: obs")
        actions = {
            name: self._pilots[name].rules.heads.join(self._learners[name].act(inputs))
            for name, inputs in self._see(self._step, learn=True).items()
        }
        self._step = step = self._env.step(actions)
        self.steps += self._env.num_envs
        truncated = any(frame.truncated.any() for frame in step.values())
        final = self._see(step.final or step) if truncated else {}
        for name, frame in step.items():
            self._learners[name].record(Outcome(frame.reward, frame.terminated, frame.truncated, final.get(name)))
        if (finished := self._episodes.add(step)) is not None:
            self._episode_count += len(finished["return"])
            self._recent = join(self._recent, finished, keep=max(_RECENT_EPISODES, self._env.num_envs))

    def _see(self, step: Step, *, learn: bool = False) -> dict[str, Inputs]:
        obs = {name: self._pilots[name].see(f.obs, f.alive if learn else None) for name, f in step.items()}
        rest = self._rest(step, obs, learn) if self.config.algo.centralized else {}
        return {name: Inputs(obs[name], f.mask, f.alive, f.acting, rest.get(name)) for name, f in step.items()}

    def _rest(self, step: Step, obs: Mapping[str, nested.Nested], learn: bool) -> dict[str, Tensor]:
        """For each group's central critic, ``[env, feature]``: the env's state, or else the other groups."""
        if (space := self._env.state_space) is not None:
            state = step.state
            if "state" in self._modules:
                state = self._modules["state"](state, torch.ones_like(step.done) if learn else None)
            return dict.fromkeys(step, spaces.features(space, state))
        if len(step) == 1:
            return {}
        seen = {
            name: spaces.features(pilot.task.observation_space, obs[name]) * step[name].alive[..., None]
            for name, pilot in self._pilots.items()
        }
        return {name: torch.cat([seen[other].flatten(1) for other in step if other != name], 1) for name in step}


def load_module(module: nn.Module, saved: Mapping[str, Tensor]) -> None:
    module.load_state_dict(nested.unflatten(saved, like=dict(module.state_dict())))

"""Which player plays each agent: all that stands behind a `Policy`."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey.algos.pqn import PQN
from covey.core import sets, spaces
from covey.core.step import Frame, Group, Step, heads_of, require_finite
from covey.policy.config import RunConfig
from covey.policy.critics import Critics
from covey.policy.module import PolicyModule, load_module
from covey.policy.observer import Observer
from covey.policy.partners import PartnerRunner
from covey.policy.runner import Partners, Player, PolicyRunner, gather, locate_for, modules_of
from covey.policy.specs import HEURISTIC
from covey.util import nested, options, seeds
from covey.util.nested import Nested, Tensors
from covey.util.resources import checking_tensors


class PolicyMapping:
    def __init__(self, config: RunConfig, device: torch.device) -> None:
        self.config, self.device = config, device
        self.modules: dict[str, PolicyModule] = {}
        """Of the policies that have a network, frozen ones too."""
        self.players: dict[str, list[Player]] = {name: [None] * group.size for name, group in config.groups.items()}
        self._names = {name: [""] * group.size for name, group in config.groups.items()}  # of each agent's policy
        lists: dict[str, dict[int, dict[int, Player]]] = {}  # of partners: by name, place and column
        with seeds.initializing(config.seed, "actors"):
            for name, spec in config.policies.items():
                player: Player = spec.script.source if spec.script else HEURISTIC if spec.heuristic else None
                if spec.algo is not None:
                    player = self.modules[name] = PolicyModule(spec, config.groups[next(iter(spec.columns))], device)
                    if spec.weights is not None:
                        load_module(player, spec.weights)
                for group, columns in spec.columns.items():
                    for column in columns:
                        self.players[group][column], self._names[group][column] = player, name
                        if spec.partner is not None:
                            lists.setdefault(spec.partner[0], {}).setdefault(spec.partner[1], {})[column] = player
        for agent, lineups in lists.items():
            partners, (group, _) = Partners([*lineups.values()]), find_agent(config.groups, agent)
            for column in partners.lineups[0]:
                self.players[group][column] = partners
        self.learning = {name: module for name, module in self.modules.items() if module.spec.learns}
        self.all_modules = nn.ModuleList(self.modules.values())
        self._critics: Critics | Tensors = {}  # Saved weights become networks when they are first needed.
        self._masked, self._opponents_draw = True, False
        self._start(config.seed)

    def weights(self) -> Tensors:
        """Of the actors and their connectors."""
        return dict(self.all_modules.state_dict())

    def load_weights(self, weights: Mapping[str, Tensor], critics: Tensors) -> None:
        """`critics` are the weights of those that match, and are empty if there are none."""
        load_module(self.all_modules, weights)
        self._critics = nested.apply(torch.clone, critics)

    def use_critics(self, critics: Critics) -> None:
        """Those that are being trained."""
        self._critics = critics

    def critic_weights(self) -> Tensors:
        return self._critics.weights() if isinstance(self._critics, Critics) else self._critics

    def critics(self, state: Nested = None) -> Critics | None:
        """`state` is a `Step.state`, for a run that did not record its space."""
        # PQN's values come from its actors, so it saves nothing here.
        if not isinstance(saved := self._critics, Critics) and (saved or isinstance(self.config.algo, PQN)):
            space = self.config.state_space
            if unrecorded := isinstance(space, str):
                space = None if state is None else spaces.space_of(state, 1)
            observer = self.observer(space)
            with checking_tensors():
                critics = Critics(self.config, self.config.algo, self.learning, observer, self._generator, {})
            with contextlib.suppress(*[ValueError] * unrecorded):  # The space cannot always be told from a value.
                critics.load_weights({name: saved[name] for name in critics.weights().keys() & saved.keys()})
                self._critics = critics
        return self._critics if isinstance(self._critics, Critics) else None

    def observer(self, state_space: spaces.Space | None) -> Observer:
        """For `all_runners`."""
        names = [self._names[runner.group.name][(runner.columns or [0])[0]] for runner in self.all_runners]
        return Observer(self.config, self.all_runners, names, state_space).to(self.device)

    def fork(
        self,
        seed: int,
        players: Mapping[str, list[Player]] | None = None,
        *,
        masked: bool = True,
        opponents_draw: bool = False,
    ) -> "PolicyMapping":
        """The same weights, with memories and random draws of their own. Unless `masked`, learners see no masks."""
        fork = copy.copy(self)
        fork.players, fork._masked, fork._opponents_draw = dict(players or self.players), masked, opponents_draw
        fork._start(seed)
        return fork

    @torch.no_grad()
    def __call__(self, step: Step, *, deterministic: bool = True, allow_unmasked: bool = False) -> dict[str, Nested]:
        actions = {}
        locate_for(self.all_runners, step)
        for name, given in step.items():
            runners = self.runners_of(name)
            frame = self.read(runners, given.obs, given.mask, allow_unmasked, given)
            parts = []
            for runner in runners:
                runner.follow(share := runner.share_of(frame), step.first)
                parts.append(self.play(runner, share, deterministic, step=step))
            action = runners[0].rules.narrowed(gather(runners, parts))
            actions[name] = nested.apply(lambda part: part.to(step.done.device), action)
        return actions

    def play(
        self,
        runner: PolicyRunner,
        frame: Frame,
        deterministic: bool,
        previous: Tensors | None = None,
        *,
        step: Step | None = None,
    ) -> Nested:
        opposes = runner.player not in self.learning.values()
        how = {
            "deterministic": deterministic and not (opposes and self._opponents_draw),
            "masked": self._masked or opposes,
        }
        return runner.play(frame, self._generator, **how, previous=previous, step=step)

    def runners_of(self, name: str | None) -> list[PolicyRunner]:
        """Those of a group, or one for a single agent."""
        groups = self.config.groups
        if name is None:
            if len(groups) > 1:
                raise ValueError(f"this policy has several groups, so pass group=: one of {list(groups)}")
            name = next(iter(groups))
        if name not in self.runners:
            group, column = find_agent(groups, name)
            if isinstance(player := self.players[group][column], Partners):
                player = Partners([{column: lineup[column]} for lineup in player.lineups])
            self.runners[name] = runners_for(groups[group], [player], self.device)
            for member in self.runners[name][0].members:
                member.stand_for([column], named=True)
        return self.runners[name]

    def read(
        self, runners: Sequence[PolicyRunner], obs: Nested, mask: Nested, unmasked: bool, given: Frame | None = None
    ) -> Frame:
        """A checked frame on our device. Without a `given` one, every agent is acting."""
        group, name = runners[0].group, f"group {runners[0].group.name!r}"
        space = space_for(runners, obs)
        batch = spaces.batch_shape(space, obs, f"{name}: obs")
        if len(runners) > 1 and batch[1] != group.size:
            raise ValueError(f"several policies share the {group.size} agents of {name}, but obs has {batch[1]}")
        if mask is None and group.name in self.config.masked and self.config.use_masks and not unmasked:
            raise ValueError(f"{name} was trained with action masks: pass mask=, or allow_unmasked=True")
        obs = spaces.conform(space, obs, batch, self.device, f"{name}: obs")
        obs = spaces.rounded(space, obs)
        require_finite(obs, f"{name}: obs")
        spaces.require_choices_within(group.observation_space, obs, f"{name}: obs")
        everyone = torch.ones(batch, dtype=torch.bool, device=self.device)
        frame = Frame.start(
            obs, heads_of(group).conform_mask(mask, batch, self.device, f"{name}: mask"), everyone, everyone
        )
        for field in ("alive", "acting", "reward", "terminated", "truncated", "position") if given else ():
            setattr(frame, field, nested.apply(lambda part: part.to(self.device), getattr(given, field)))
        return frame

    def _start(self, seed: int) -> None:
        self._generator = seeds.generator(seed, "acting", self.device)
        self.runners = {
            name: runners_for(self.config.groups[name], players, self.device) for name, players in self.players.items()
        }
        """By group; and by agent, for those that have been asked for by name."""
        self.all_runners = [runner for runners in self.runners.values() for runner in runners]
        """Those of the groups."""


def runners_for(group: Group, players: Sequence[Player], device: torch.device) -> list[PolicyRunner]:
    """One for each distinct player, given the player of each agent."""
    distinct, runners = list({id(player): player for player in players}.values()), list[PolicyRunner]()
    for player in distinct:
        columns = [i for i, each in enumerate(players) if each is player] if len(distinct) > 1 else None
        if isinstance(player, Partners):
            runners.append(PartnerRunner(group, columns, player, device))
        else:
            runners.append(PolicyRunner(group, columns, player, device))
    guides = [player for player in distinct if isinstance(player, PolicyModule) and player.spec.connectors]
    for member in (member for runner in runners for member in runner.members):
        if member.player is None and guides:
            member.guide = PolicyRunner(group, member.columns, guides[0], device)
    return runners


def space_for(runners: Sequence[PolicyRunner], obs: Nested) -> spaces.Space:
    space = runners[0].group.observation_space
    return sets.fitted(space, obs, "obs") if pools_sets(runners) else space


def pools_sets(runners: Sequence[PolicyRunner]) -> bool:
    modules = modules_of(runners)
    return bool(modules) and all(module.pools for module in modules)


def find_agent(groups: Mapping[str, Group], name: Any) -> tuple[str, int]:
    """The group and column of an agent, by covey's name for it or else its own library's."""
    for names in ("names", "ids"):
        for key, group in groups.items():
            if name in getattr(group, names):
                return key, getattr(group, names).index(name)
    agents = [str(agent) for group in groups.values() for agent in (*group.names[:8], *group.ids[:8])]
    raise options.unknown("group or agent", name, [*groups, *agents])

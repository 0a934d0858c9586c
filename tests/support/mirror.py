"""A built-in scenario beside real VMAS's: which bodies correspond, and copying what an episode remembers."""

import torch
import vmas

import covey
from tests.support import peer

# The start of VMAS's names for each team's bodies, where that is not the team's own name less a final s.
PREFIXES = {
    "adversaries": "adversary",
    "rod": "joint agent",
    "rods": "joint agent",
    "weight": "mass",
    "goal": ("goal", "joint_goal"),
    "leader": ("target", "lead_adversary"),
    "blocks": "passage",
    "gaps": "passage",
}


class Mirror:
    def __init__(self, name, num_envs, **options):
        self.name = name
        self.theirs = vmas.make_env(name, num_envs, seed=0, **options)
        self.env = covey.make(name, num_envs, auto_reset=False, **options)
        self.world = self.env.world
        teams = {team: self._entities(team) for team in self.world.teams}
        self.teams = {team: entities for team, entities in teams.items() if len(entities) == len(self.world[team])}
        self.teams.pop("walls", None)  # They are in another order, and never move.

    def _entities(self, team):
        found = [e for e in self.theirs.world.entities if e.name.startswith(PREFIXES.get(team, team.removesuffix("s")))]
        return [e for e in found if e.collide == (team == "blocks")] if team in ("blocks", "gaps") else found

    def their_actions(self, actions):
        """In VMAS an agent that cannot move still takes a force."""
        by_agent = {a: actions[group][:, i] for group in actions for i, a in enumerate(self.teams[group])}
        return [torch.nn.functional.pad(by_agent[a], (2 * (not a.movable), 0)) for a in self.theirs.agents]

    def by_group(self, values):
        by_agent = dict(zip(self.theirs.agents, values, strict=True))
        return {group: torch.stack([by_agent[a] for a in self.teams[group]], 1).float() for group in self.env.groups}

    def their_state(self):
        return {
            (team, field): value for team, each in self.teams.items() for field, value in peer.state_of(each).items()
        }

    def nudged(self, physics):
        """Where VMAS's `physics` would take its world if every position were off by one bit."""
        fields = ("pos", "vel", "rot", "ang_vel")
        saved = {e.state: [getattr(e.state, field).clone() for field in fields] for e in self.theirs.world.entities}
        for state in saved:
            state.pos = state.pos.nextafter(9 * torch.randn_like(state.pos).sign())
        physics()
        result = self.their_state()
        for state, values in saved.items():
            state.pos, state.vel, state.rot, state.ang_vel = values
        return result

    def copy_everything(self):
        world, scenario, agents = self.world, self.theirs.scenario, self.teams.get("agents", [])
        peer.copy_state(self.teams, world)
        world.steps[:] = self.theirs.steps
        if agents and "integral" in (memory := world["agents"].memory):
            memory["integral"] = torch.stack([a.controller.accum_errs for a in agents], 1)
            memory["error"] = torch.stack([a.controller.prev_err for a in agents], 1)
        if agents and "delayed" in (memory := world["agents"].memory):
            memory["delayed"] = torch.stack([torch.stack(a.input_queue, 1) for a in agents], 1)
        if "goal" in world.memory:
            self._copy_goals()
        if self.name == "dispersion":
            world["food"].active = torch.stack([~food.eaten for food in self.teams["food"]], 1)
        elif self.name == "discovery":
            world["targets"].active = ~scenario.all_time_covered_targets
        elif self.name == "wind_flocking":
            world["agents"].gravity = torch.stack([a.gravity for a in agents], 1)
            world["agents"].force = torch.stack(
                [torch.zeros_like(a.gravity) if a.action.u is None else a.action.u for a in agents], 1
            )
        elif self.name == "sampling":
            world["peaks"].pos, world.memory["visited"] = torch.stack(scenario.locs, 1), scenario.sampled.flatten(1)
            world.memory["highest"] = self.env.scenario.density_map(world, 0.0).amax((1, 2))[:, None]
        elif self.name == "simple_crypto":
            (alice,) = self.teams["alice"]
            world.memory["key"], world.memory["secret"] = alice.key[:, None], alice.secret[:, None]

    def _copy_goals(self):
        agents, landmarks = self.theirs.agents, self.teams["landmarks"]
        goals = (
            [agents[0].goal]
            if hasattr(agents[0], "goal") and agents[0].goal
            else [a.goal_b for a in agents[::-1] if a.goal_b]
        )
        self.world.memory["goal"] = [landmarks.index(goal) for goal in goals]
        self.world["goals"].pos = torch.stack([goal.state.pos for goal in goals], 1)

    def lure(self, where):
        """Put what moves near other things, so that the rarer rules come into play. What is joined moves as one."""
        entities = self.theirs.world.entities
        movers, count = [e for e in entities if e.movable], len(where)
        places = peer.state_of(entities)["pos"]
        places = places.where(places.abs() < 9, 0.0)  # not a target that was sent far away
        for party in [movers] if "joint" in "".join(e.name for e in entities) else [[mover] for mover in movers]:
            spread = 10 ** (-2.5 + 2 * torch.rand(count, 1))
            target = places[range(count), torch.randint(len(entities), (count,))] + spread * torch.randn(count, 2)
            shift = (target - party[0].state.pos) * (where & (torch.rand(count) < 0.7))[:, None]
            for entity in party:
                entity.state.pos = entity.state.pos + shift

"""Playing a batch of covey's `mpe/` envs beside as many of mpe2's, from the same states and with the same dice."""

import dataclasses

import numpy as np
import torch
from mpe2.all_modules import mpe_environments

import covey
from covey.scenarios.mpe import TASKS
from covey.scenarios.mpe.treasure import NOTHING, MpeTreasure

MODULES = {name.rpartition("/")[2].rpartition("_v")[0]: module for name, module in mpe_environments.items()}


@dataclasses.dataclass(kw_only=True)
class GivenTreasures(MpeTreasure):
    def build(self, world):
        super().build(world)
        world.remember("next_pos", (self.num_treasures, 2))
        world.remember("next_color", self.num_treasures, dtype=torch.long)

    def new_treasures(self, world):
        return world.memory["next_pos"], world.memory["next_color"]


def reference(task, curriculum_stage=0, max_steps=25, **options):
    env = MODULES[task].parallel_env(max_cycles=max_steps, **options)
    if curriculum_stage:  # mpe2 1.2 ignores `set_curriculum_stage`, and always reads the first entry of this table.
        env.unwrapped.scenario.CURRICULUM_STAGES = env.unwrapped.scenario.CURRICULUM_STAGES[curriculum_stage:]
    return env


def memory_of(task, world):
    """What covey remembers of the start of an episode in mpe2's `world`."""
    agents, index = world.agents, world.landmarks.index
    if task in ("simple_adversary", "simple_push"):
        return {"goal": [index(agents[0].goal_a)]}
    if task in ("simple_reference", "simple_speaker_listener"):
        return {"goal": [index(agent.goal_b) for agent in agents if not agent.silent]}
    if task == "simple_crypto":
        return {"goal": [index(agents[0].goal_a)], "key": [int(agents[2].key.argmax())]}
    if task == "collect_treasure":
        return {"color": [each.type for each in world.landmarks], "held": [NOTHING] * world.num_collectors}
    return {}


def share_motion(world, peers):
    """Both sides get mpe2's positions and velocities in float32, since contacts amplify a difference in rounding."""
    worlds, sizes = [peer.unwrapped.world for peer in peers], [len(world[team]) for team in world.teams]
    for field in ("pos", "vel"):
        states = [[each.state for each in theirs.entities[: sum(sizes)]] for theirs in worlds]
        values = np.float32([[getattr(state, f"p_{field}") for state in row] for row in states])
        for row, numbers in zip(states, values.astype(float), strict=True):
            for state, number in zip(row, numbers, strict=True):
                setattr(state, f"p_{field}", number)
        for team, part in zip(world.teams, torch.from_numpy(values).split(sizes, 1), strict=True):
            setattr(world[team], field, part)


def compare(task, act, envs, steps, *, alter=None, compile=True, **options):
    """The number of env steps that agreed. `act` maps a `Step` to actions, and `alter` may change each mpe2 world."""
    task = task.removeprefix("mpe/")
    env = covey.make(GivenTreasures if task == "collect_treasure" else TASKS[task], envs, compile=compile, **options)
    peers, seeds = [reference(task, **options) for _ in range(envs)], iter(range(10**9))
    seats = [(name, i) for name, group in env.groups.items() for i in range(group.size)]
    ids = dict(zip(seats, peers[0].possible_agents, strict=True))
    for (name, _), agent in ids.items():
        assert env.groups[name].action_space == peers[0].action_space(agent)
    restarting, returns = range(envs), np.zeros(envs)
    step = env.reset()
    for _ in range(steps):
        first = {}
        for i in restarting:
            first[i], returns[i] = peers[i].reset(seed=next(seeds))[0], 0
            if task == "collect_treasure":
                # mpe2 would reuse the numbers of its reset. Two treasures can then lie at one point, and rounding
                # decides which is nearer.
                peers[i].unwrapped.world.np_random = np.random.default_rng(next(seeds))
            if alter:
                alter(peers[i].unwrapped.world)
            for name, value in memory_of(task, peers[i].unwrapped.world).items():
                env.world.memory[name][i] = torch.tensor(value)
        share_motion(env.world, peers)
        if first:  # The step still shows the starts that covey drew.
            step.state = env.scenario.state(env.world)
            for name, obs in env.scenario.observe(env.world).items():
                step[name].obs = obs
            _assert_equal("first observations", step, ids, "obs", first)
        actions = act(step)
        given = actions if isinstance(actions, dict) else dict.fromkeys(env.groups, actions)
        chosen = {agent: given[name][:, i].numpy() for (name, i), agent in ids.items()}
        played = [peer.step({agent: each[i].copy() for agent, each in chosen.items()}) for i, peer in enumerate(peers)]
        if task == "collect_treasure":
            treasures = [peer.unwrapped.world.landmarks for peer in peers]
            env.world.memory["next_pos"] = np.array([[each.state.p_pos for each in row] for row in treasures])
            env.world.memory["next_color"] = [[each.type for each in row] for row in treasures]
        step = env.step(actions)
        returns += [sum(rewards.values()) for _, rewards, *_ in played]
        _assert_same_step(step, ids, peers, played, returns)
        restarting = [i for i, peer in enumerate(peers) if not peer.agents]
    return envs * steps


def _assert_same_step(step, ids, peers, played, returns):
    last = step if step.final is None else step.final
    for k, (field, source) in enumerate({"obs": last, "reward": step, "terminated": step, "truncated": step}.items()):
        _assert_equal(field, source, ids, field, {i: each[k] for i, each in enumerate(played)})
    assert step.done.tolist() == [not peer.agents for peer in peers]
    assert all(frame.mask is None for frame in step.values())
    np.testing.assert_allclose(last.state, np.array([peer.state() for peer in peers]), 1e-5, 2e-5, err_msg="state")
    if "team_return" in step.info:
        np.testing.assert_allclose(step.info["team_return"], returns, 1e-4, 1e-3, err_msg="team_return")


def _assert_equal(what, step, ids, field, expected):
    """`expected` is by env, and then by mpe2's agent."""
    for (name, i), agent in ids.items():
        ours = getattr(step[name], field)[list(expected), i].numpy()
        theirs = np.array([each[agent] for each in expected.values()])
        assert ours.shape == theirs.shape, f"{what} of {agent}"
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 1e-5, 2e-5, err_msg=f"{what} of {agent}")

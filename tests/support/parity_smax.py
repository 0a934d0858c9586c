"""Steps `smax/` beside JaxMARL's HeuristicEnemySMAX, from JaxMARL's states and with its dice."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces
from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario
from jaxmarl.environments.smax.smax_env import Scenario
from pettingzoo import ParallelEnv

import covey
from covey.scenarios.smax import FAMILY
from covey.scenarios.smax.battle import Battle

TOLERANCE = 2e-4  # Positions reach 32, where floats lie 4e-6 apart, and pushes magnify such differences.
NUDGE = 1e-5  # map units
NUDGES = 24


@dataclasses.dataclass(kw_only=True)
class GivenDice(Battle):
    """Its dice are in its memory, where the test puts the reference's."""

    def build(self, world):
        super().build(world)
        world.remember("reload_dice", (self.world_steps_per_env_step, self.num_units))
        world.remember("enemy_dice", (2, self.num_enemies))

    def reload_dice(self, world):
        return world.memory["reload_dice"]

    def enemy_dice(self, world):
        return world.memory["enemy_dice"]


def reference(task, **options):
    """The reference takes the teams from a record, and its tables as arrays."""
    teams = {name: options.pop(name) for name in Scenario.__dataclass_fields__ if name in options}
    scenario = map_name_to_scenario(task).replace(**teams)
    if teams:
        types = teams.get("unit_types") or [0] * (scenario.num_allies + scenario.num_enemies)
        scenario = scenario.replace(unit_types=jnp.array(types, jnp.uint8))
    tables = {name: jnp.array(value) for name, value in options.items() if isinstance(value, tuple)}
    return HeuristicEnemySMAX(scenario=scenario, **options | tables)


def dice_of(env, key):
    """What `env.step_env` draws from that key. Its random choices count from the other end."""
    key, enemy_key = jax.random.split(key)
    uniform = jax.vmap(jax.random.uniform)
    chase, shoot = jax.vmap(jax.random.split, out_axes=1)(jax.random.split(enemy_key, env.num_enemies))

    def substep(key, _):
        key, own = jax.random.split(key)
        return key, uniform(jax.random.split(own, len(env.all_agents)))

    _, reload = jax.lax.scan(substep, key, length=env.world_steps_per_env_step)
    return {"reload_dice": reload, "enemy_dice": (1 - jnp.stack([uniform(shoot), uniform(chase)])).clip(max=1 - 2**-24)}


def memory_of(env, state):
    """The reference's state as covey keeps it. The reference sets the enemies' goals in its first step."""
    units, script = state.state, state.enemy_policy_state
    (east, north), attack = units.prev_movement_actions.T, units.prev_attack_actions
    opposite = jnp.array([env.map_width, env.map_height]) - units.unit_positions[env.num_allies :]
    return {
        "types": units.unit_types,
        "pos": units.unit_positions,
        "health": units.unit_health,
        "cooldown": units.unit_weapon_cooldowns,
        "actions": jnp.select(
            [attack > 0, north > 0.5, east > 0.5, north < -0.5, east < -0.5], [attack, 0, 1, 2, 3], 4
        ),
        "goals": jnp.where(units.step == 0, opposite, script.default_target),
        "targets": script.last_attacked_enemy,
    }


def _start(env, key):
    return env.reset(key)[1]


def _look(env, state):
    """The observations and the masks, ``[agent, ...]``."""
    return [
        jnp.stack([each[name] for name in env.agents]) for each in (env.get_obs(state), env.get_avail_actions(state))
    ]


def play(env, key, state, actions):
    """One env's step: its next state, its dice, and all that covey must give."""
    obs, after, rewards, dones, _ = env.step_env(key, state, dict(zip(env.agents, actions, strict=True)))
    masks, alive = env.get_avail_actions(after), after.state.unit_alive
    allies_live, enemies_live = alive[: env.num_allies].any(), alive[env.num_allies :].any()
    given = {"obs": obs, "mask": masks, "reward": rewards}
    found = {name: jnp.stack([each[agent] for agent in env.agents]) for name, each in given.items()}
    found |= {"state": obs["world_state"], "done": dones["__all__"], "success": allies_live & ~enemies_live}
    found |= {"terminated": ~(allies_live & enemies_live)} | memory_of(env, after)
    return after, dice_of(env, key), found | {"actions": found["actions"] * alive}  # Nobody sees what the dead do.


@functools.cache
def _compiled(task, options):
    env = reference(task, **dict(options))
    return [jax.jit(jax.vmap(functools.partial(function, env))) for function in (_start, memory_of, play, _look)]


def _restarted(state, fresh, done):
    return jax.tree.map(lambda old, new: np.where(done, np.array(new).T, np.array(old).T).T, state, fresh)


def _tensors(arrays):
    return {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}


def _results(env, step):
    frame, memory = step["agents"], env.world.memory
    assert frame.alive[~step.done].all()
    found = {"obs": frame.obs, "mask": frame.mask, "reward": frame.reward, "state": step.state, "done": step.done}
    found |= {"success": step.info["success"], "terminated": frame.terminated[:, 0]}
    return {**memory, **found, "actions": memory["actions"] * (memory["health"] > 0)}


def _differing(ours, theirs):
    """For each name, bool ``[env]``."""
    gaps = {name: (ours[name].float() - value.float()).abs() for name, value in _tensors(theirs).items()}
    return {name: ~(gap.reshape(len(gap), -1) <= TOLERANCE).all(1) for name, gap in gaps.items()}


def _wrong(ours, theirs):
    return functools.reduce(torch.logical_or, _differing(ours, theirs).values())


def _nudged(state, seed):
    pos = state.state.unit_positions
    noise = np.random.default_rng(seed).uniform(-NUDGE, NUDGE, pos.shape).astype(np.float32)
    return state.replace(state=state.state.replace(unit_positions=pos + noise))


def compare(task, act, envs, steps, *, rules=GivenDice, changed=None, **options):
    """Play `steps` steps in each of `envs` envs, and return how many were compared. `act` maps a `Step` to actions.

    Rounding decides whether a unit right at the edge of a range is within it. So a step that differs must equal the
    reference's from positions within `NUDGE` of the same ones, and at most one in 500 may need that.
    For a control, covey's side alone takes other `rules`, or the options that are `changed`.
    """
    task = task.removeprefix("smax/")
    start, remembered, advance, _ = _compiled(task, tuple(options.items()))
    scenario = rules(**vars(FAMILY.find(task)) | options | (changed or {}))
    env = covey.make(scenario, envs, compile=True, auto_reset=False)
    keys = np.array(jax.random.split(jax.random.PRNGKey(0), (steps + 1, 2, envs)))
    state, done, nudged = start(keys[-1, 0]), np.ones(envs, bool), 0
    env.reset()
    for number, (reset_keys, step_keys) in enumerate(keys[:-1]):
        state = _restarted(state, start(reset_keys), done)
        env.reset(torch.from_numpy(done))
        for name, value in _tensors(remembered(state)).items():
            env.world.memory[name] = value
        actions = act(env.observe())
        actions = actions["agents"] if isinstance(actions, dict) else actions
        after, dice, theirs = advance(step_keys, state, chosen := actions.numpy().astype(np.int32))
        for name, value in _tensors(dice).items():
            env.world.memory[name] = value
        ours = _results(env, env.step(actions))
        wrong, done = _wrong(ours, theirs), np.array(theirs["done"]) | ours["done"].numpy()
        nudged += int(wrong.sum())
        for seed in range(NUDGES):
            if wrong.any():
                wrong &= _wrong(ours, advance(step_keys, _nudged(state, seed), chosen)[2])
        names = [name for name, differs in _differing(ours, theirs).items() if (differs & wrong).any()]
        assert not names, f"step {number} of envs {wrong.nonzero()[:, 0].tolist()} differs in {names}"
        state = after
    assert nudged <= 1 + envs * steps / 500, f"{nudged} steps differ by rounding"
    return envs * steps


class ReferenceEnv(ParallelEnv):
    """The reference for `covey.evaluate`: ``covey.evaluate(run, lambda: ReferenceEnv("2s3z"))``."""

    def __init__(self, task):
        self.metadata, self._env = {}, reference(task)
        self._start, _, self._advance, self._look = _compiled(task, ())
        self.possible_agents = [f"agents_{number}" for number in range(self._env.num_allies)]

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (self._env.obs_size,))

    def action_space(self, agent):
        return spaces.Discrete(self._env.num_ally_actions)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "_generator"):
            self._generator = np.random.default_rng(seed)
        self.agents, self._state = self.possible_agents, self._start(self._key())
        return self._seen()

    def step(self, actions):
        chosen = np.array([[actions[agent] for agent in self.agents]], np.int32)
        self._state, _, found = self._advance(self._key(), jax.tree.map(np.array, self._state), chosen)
        over, done, won = (bool(found[name][0]) for name in ("terminated", "done", "success"))
        obs, infos = self._seen(is_success=won)
        shared = (dict.fromkeys(obs, value) for value in (float(found["reward"][0, 0]), over, done and not over))
        self.agents = [] if done else self.agents
        return obs, *shared, infos

    def _key(self):
        return self._generator.integers(2**32, size=(1, 2), dtype=np.uint32)

    def _seen(self, **info):
        obs, masks = (np.array(each[0]) for each in self._look(jax.tree.map(np.array, self._state)))
        infos = ({"action_mask": mask.astype(np.int8), **info} for mask in masks)
        return dict(zip(self.agents, obs, strict=True)), dict(zip(self.agents, infos, strict=True))

"""Learning other libraries' envs, on 3 seeds.

    python benchmarks/other_envs.py [classic] [lander] [simpler] [taxi] [minigrid] [memory] [tictactoe]

Settings are the defaults, but for those in each function. Scores are over fresh episodes, with deterministic actions.
`lander` needs Box2D. `taxi` needs sb3-contrib. It times both sides from making the envs until 100 episodes first score
+7, looking after every update, and leaves the time of that looking out.
"""

import sys
import time

import gymnasium
import numpy as np
import torch
from common import SEEDS, Table, describe_machine, finish, speed_up

import covey
from covey.connectors import FrameStack, OneHot
from covey.policy.facade import mapping_of


def reach(table, label, env, target, episodes=200, **keywords):
    scores, illegal = [], 0
    for seed in SEEDS:
        policy = covey.train(env, seed=seed, verbose=False, **keywords)
        result = covey.evaluate(policy, env, deterministic=True, episodes=episodes, seed=1000)
        scores.append(result.return_mean)
        illegal += result.illegal_actions
    cells = (
        mapping_of(policy).config.algo.name,
        f"{keywords['steps']:,}",
        ", ".join(f"{s:.3g}" for s in scores),
        illegal,
    )
    table.row(label, *cells, ok=target is None or (min(scores) >= target and not illegal))


def scores_table():
    return Table("task", "algorithm", "steps", "return on each seed", "illegal actions")


def classic():
    table = scores_table()
    reach(table, "CartPole-v1", "gym:CartPole-v1", 475, steps=100_000)
    reach(table, "Taxi-v4", "gym:Taxi-v4", 7, steps=300_000)


def lander():
    reach(scores_table(), "LunarLander-v3", "gym:LunarLander-v3", 200, 100, steps=500_000)


def simpler():
    table = scores_table()
    for algo in ("a2c", "pg"):
        reach(table, "CartPole-v1", "gym:CartPole-v1", None, algo=algo, steps=200_000)


def minigrid():
    pieces = [OneHot("image", depths=(11, 6, 3)), OneHot(), FrameStack(2)]
    env = "gym:minigrid:MiniGrid-DoorKey-5x5-v0"
    reach(scores_table(), "MiniGrid DoorKey-5x5", env, 0.9, 100, steps=60_000, connectors=pieces)


class Recall(gymnasium.Env):
    """One of 4 cues, 8 blank steps, and then the question. A right answer pays 1, so chance scores 0.25."""

    action_space, observation_space = gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.integers(4))
        return self.cue, {}

    def step(self, action):
        self.t += 1
        return 4 + (self.t == 9), float(self.t == 10 and action == self.cue), self.t == 10, False, {}


def memory():
    table = scores_table()
    for kind in ("lstm", "gru", "mingru", None):
        label = f"recall, {kind or 'no memory'}"
        reach(table, label, Recall, kind and 0.99, 1000, steps=100_000, algo_args={"memory": kind})


def tictactoe():
    name, games, table = "pettingzoo:classic/tictactoe-v3", 2000, Table("seed", "won", "drawn", "lost")
    for seed in SEEDS:
        policy = covey.train(name, seed=seed, steps=200_000, eval_every=20_000, eval_episodes=400, verbose=False)
        env, outcomes = covey.make(name, 50, seed=1000), []
        ours = torch.eye(2, dtype=torch.bool).repeat(25, 1)  # [env, agent]: each seat in half of the envs
        step, played = env.reset(), torch.zeros(50)
        while played.min() < games // 50:
            step = env.step(policy(step)["agents"].where(ours, env.sample_actions()["agents"]))
            outcomes += step["agents"].reward[ours][step.done & (played < games // 50)].tolist()
            played += step.done
        shares = [outcomes.count(reward) / games for reward in (1, 0, -1)]
        table.row(seed, *(f"{share:.1%}" for share in shares), ok=shares[2] < 0.03)


class Race:
    """A stopwatch that stops once a policy scores +7 on Taxi."""

    def __init__(self):
        self.envs = [gymnasium.make("Taxi-v4") for _ in range(100)]
        self.start, self.result = time.perf_counter(), (float("inf"), 0)

    def look(self, act, steps):
        paused, total = time.perf_counter(), 0
        running = [(env, *env.reset(seed=i)) for i, env in enumerate(self.envs)]
        for _ in range(40):  # No good episode is longer; the rest count as lost.
            actions = act(np.array([obs for _, obs, _ in running]), np.array([i["action_mask"] for *_, i in running]))
            steps_taken = [(env, *env.step(int(a))) for (env, *_), a in zip(running, actions, strict=True)]
            total += sum(reward for _, _, reward, *_ in steps_taken)
            if not (running := [(env, obs, info) for env, obs, _, done, _, info in steps_taken if not done]):
                break
        if won := (total - 160 * len(running)) / 100 >= 7:
            self.result = (paused - self.start, steps)
        self.start += time.perf_counter() - paused
        return won


def taxi_with_covey(seed):
    race = Race()

    def callback(row, policy):
        return race.look(lambda obs, masks: policy.act(obs[:, None], masks[:, None])[:, 0], row["steps"])

    covey.train("gym:Taxi-v4", steps=300_000, seed=seed, callbacks=[callback], verbose=False)
    return race.result


def taxi_with_sb3(seed):
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.wrappers import ActionMasker
    from stable_baselines3.common.vec_env import DummyVecEnv

    def make():
        return ActionMasker(gymnasium.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s))

    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # Its first use imports for seconds.
    race = Race()
    tuned = {"n_steps": 128, "batch_size": 512, "n_epochs": 4, "learning_rate": 3e-3, "ent_coef": 0.01}
    model = MaskablePPO("MlpPolicy", DummyVecEnv([make] * 16), seed=seed, **tuned)
    while model.num_timesteps < 300_000:
        model.learn(2048, reset_num_timesteps=False)
        if race.look(
            lambda obs, masks: model.predict(obs, action_masks=masks, deterministic=True)[0], model.num_timesteps
        ):
            break
    return race.result


def taxi():
    table, totals = Table("seed", "covey", "MaskablePPO", "ratio"), np.zeros(2)
    taxi_with_covey(len(SEEDS))  # Pays for compiling.
    for seed in SEEDS:
        results = [side(seed) for side in (taxi_with_covey, taxi_with_sb3)]
        totals += [seconds for seconds, _ in results]
        table.row(
            seed, *(f"{s:.1f} s, {steps:,} steps" for s, steps in results), speed_up(results[1][0] / results[0][0])
        )
    table.row(
        "all", *(f"{total:.1f} s" for total in totals), speed_up(totals[1] / totals[0]), ok=totals[0] <= totals[1] / 3
    )


if __name__ == "__main__":
    describe_machine("gymnasium", "pettingzoo", "minigrid")
    covey.train("gym:CartPole-v1", steps=100, verbose=False)  # Pays for the imports.
    parts = {part.__name__: part for part in (classic, lander, simpler, taxi, minigrid, memory, tictactoe)}
    for name in sys.argv[1:] or parts:
        parts[name]()
    finish()

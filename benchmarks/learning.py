"""What the presets learn, on 3 seeds: python benchmarks/learning.py [transfer] [demo] [presets]

transfer: policies trained in covey, scored inside real VMAS.
demo: `covey train navigation` as it stands, and trained ten times longer.
presets: each tuned preset beside a random policy and the heuristic. `balance` has 4 agents.

Seconds are those of `covey.train`, with the kernels already compiled. Scores are over 1,000 episodes with
deterministic actions. A return is per agent, up to the end of the episode.
"""

import importlib
import sys

import torch
import vmas
from common import SEEDS, Table, describe_machine, finish, timed_training

import covey
from covey.api.presets import PRESETS

EPISODES = 1000


def score_in_vmas(policy, name, **options):
    env = vmas.make_env(name, EPISODES, seed=1000, **options)
    obs, running, returns = env.reset(), torch.ones(EPISODES, dtype=torch.bool), torch.zeros(EPISODES)
    for _ in range(100):
        obs, rewards, done, _ = env.step(list(policy.act(torch.stack(obs, 1)).unbind(1)))
        returns += torch.stack(rewards).mean(0) * running
        running &= ~done
    return 1 - running.float().mean().item(), returns.mean().item()


def transfer():
    table = Table("algorithm", "seed", "seconds", "success in VMAS", "return in VMAS")
    for algo in ("ppo", "mappo"):
        for seed in SEEDS:
            policy, seconds = timed_training(
                "navigation", algo, steps=300_000, seed=seed, env_args={"shared_rew": False}
            )
            success, score = score_in_vmas(policy, "navigation", shared_rew=False)
            table.row(algo, seed, seconds, f"{success:.1%}", f"{score:.3f}", ok=success >= 0.9 and score >= 0.95)


def demo():
    table = Table("steps", "seed", "seconds", "success", "collisions per robot")
    for steps in (PRESETS["navigation"].steps, 10 * PRESETS["navigation"].steps):
        for seed in SEEDS:
            policy, seconds = timed_training("navigation", steps=steps, seed=seed)
            result = covey.evaluate(policy, episodes=EPISODES, seed=1000)
            success, collisions = result.success_rate, -result.groups["agents"].reward_terms["collision"]
            table.row(
                f"{steps:,}",
                seed,
                seconds,
                f"{success:.1%}",
                f"{collisions:.3f}",
                ok=success >= 0.9 and collisions <= 0.1,
            )


def vmas_heuristic(name, **options):
    """The return of VMAS's own heuristic, inside VMAS."""
    env = vmas.make_env(name, EPISODES, seed=1000, **options)
    policy = importlib.import_module(f"vmas.scenarios.{name}").HeuristicPolicy(continuous_action=True)
    obs, running, returns = env.reset(), torch.ones(EPISODES, dtype=torch.bool), torch.zeros(EPISODES)
    for _ in range(100):
        obs, rewards, done, _ = env.step([policy.compute_action(each, u_range=1.0) for each in obs])
        returns += torch.stack(rewards).mean(0).flatten() * running
        running &= ~done
    return returns.mean().item()


def presets(*only):
    table = Table("scenario", "algorithm", "steps", "seconds", "return on each seed", "random", "heuristic", "also")
    for name, given in [*((name, {}) for name in PRESETS), ("navigation", {"continuous_actions": False})]:
        if (only and name not in only) or name in ("football", "maze", "road_traffic"):  # worlds.py has those.
            continue
        options = given | ({"n_agents": 4} if name == "balance" else {})

        def score(policy, name=name, options=options, **more):
            return covey.evaluate(policy, name, episodes=EPISODES, seed=1000, env_args=options | more)

        policies, seconds = zip(*(timed_training(name, seed=seed, env_args=options) for seed in SEEDS), strict=True)
        results, chance = [score(policy) for policy in policies], score("random").return_mean
        returns, also = [result.return_mean for result in results], ""
        ok = min(returns) > (55 if name == "balance" else chance)
        if name in ("balance", "transport", "wheel"):
            theirs = vmas_heuristic(name, **options)
            ok, also = ok and min(returns) > theirs, f"VMAS's heuristic: {theirs:.3g}"
        elif name in ("simple_reference", "simple_speaker_listener"):
            muted = [score(policy, mute=True).return_mean for policy in policies]
            ok = all(m - chance < (r - chance) / 2 for m, r in zip(muted, returns, strict=True))
            also = "muted: " + ", ".join(f"{m:.3g}" for m in muted)
        elif name == "navigation":
            ok = min(result.success_rate for result in results) >= 0.9
            also = "success: " + ", ".join(f"{result.success_rate:.1%}" for result in results)
        clever = "" if given else f"{score('heuristic').return_mean:.3g}"
        cells = PRESETS[name].algo, f"{PRESETS[name].steps:,}", seconds[-1], ", ".join(f"{r:.3g}" for r in returns)
        table.row(name + ", discrete" * bool(given), *cells, f"{chance:.3g}", clever, also, ok=ok)


if __name__ == "__main__":
    describe_machine("vmas")
    covey.train("navigation", steps=1000, verbose=False)  # Pays for the imports and the compiling.
    for part in sys.argv[1:] or ("transfer", "demo", "presets"):
        {"transfer": transfer, "demo": demo, "presets": presets}[part]()
    finish()

"""What covey learns: python benchmarks/learning.py [transfer] [demo] [presets] [algorithms] [--out FOLDER]

transfer: policies trained in covey, scored inside real VMAS over 1,000 episodes.
demo: `covey train navigation` as it stands, and trained ten times longer.
presets: the study in presets.yaml. A random policy and the heuristic play the same episodes as each run.
algorithms: the study in algorithms.yaml.

A study's runs and its report go in FOLDER, by default runs/, and it resumes from there. Its curves replace those that
covey ships.
"""

import argparse
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import torch
import vmas
from common import SEEDS, Table, describe_machine, finish, timed_training

import covey
from covey.api.presets import PRESETS
from covey.experiments import curves, gathering, scores
from covey.scenarios import BUILT_IN
from covey.training.run import find_runs
from covey.util import seeds

HARD = ("balance", "ball_passage", "buzz_wire", "dispersion", "dropout", "give_way", "joint_passage")
HARD += ("joint_passage_size", "multi_give_way", "passage", "reverse_transport", "transport")
SEES_MORE = ("discovery", "maze", "road_traffic")  # Their heuristics read what no robot observes.
MOST_SECONDS = dict.fromkeys(BUILT_IN, 300) | dict.fromkeys(("fleet", "football", "maze", "road_traffic"), 600)
MOST_SECONDS |= {name: 1800 for name, preset in PRESETS.items() if preset.best}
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
            result = covey.evaluate(policy, deterministic=True, episodes=EPISODES, seed=1000)
            success, collisions = result.success_rate, -result.groups["agents"].reward_terms["collision"]
            table.row(
                f"{steps:,}",
                seed,
                seconds,
                f"{success:.1%}",
                f"{collisions:.3f}",
                ok=success >= 0.9 and collisions <= 0.1,
            )


def study(name):
    """Its report, and its runs."""
    folder = OUT / name
    Table.missed |= bool(covey.sweep(Path(__file__).with_name(f"{name}.yaml"), out=folder).failed)
    report = covey.report(folder, out=folder / "report", videos=0)
    shutil.copy(folder / "report" / "curves.json", curves.SHIPPED / f"{name}.json")
    ways = {row["task"]: row["deterministic"] for row in report.rows}
    runs = gathering.gather(find_runs([folder]), scores.EPISODES, {}, [], deterministic=None)
    return report, [replace(each, scores=each.ways[ways[each.config.env]]) for each in runs]


def baseline(player, runs):
    """Its mean return over the episodes that scored those runs. In a contest, each side counts alike."""
    returns = []
    for run in runs:
        env = covey.make(run.config.env, scores.EPISODES, **run.config.env_args)
        result = covey.evaluate(player, env, episodes=scores.EPISODES, seed=seeds.derived(run.config.seed, "report"))
        for side in env.sides if run.scores.contest else [env.groups]:
            sizes = [env.groups[group].size for group in side]
            returns.append(statistics.fmean([result.groups[group].return_mean for group in side], sizes))
    return statistics.fmean(returns)


def presets():
    _, every = study("presets")
    table, solved = Table("scenario", "steps", "seconds", "return", "success", "random", "heuristic"), 0
    for name, kind in BUILT_IN.items():
        if not (runs := [each for each in every if each.config.env == name]):
            continue
        returns, successes = ([run.figure(metric) for run in runs] for metric in ("return_mean", "success_rate"))
        seconds, chance = max(run.figure("seconds") for run in runs), baseline("random", runs)
        clever = baseline("heuristic", runs) if "heuristic" in vars(kind) else None
        mean, unsolved = statistics.fmean(returns), name in HARD and statistics.fmean(successes) < 0.8
        ok = seconds <= MOST_SECONDS[name] and mean > chance
        solved += name in HARD and not unsolved
        table.row(
            name + " †" * runs[0].scores.contest,
            f"{runs[0].steps / 1e6:g}M",
            f"{seconds:.0f}",
            ", ".join(f"{each:z.3g}" for each in returns),
            "" if None in successes else ", ".join(f"{each:.0%}" for each in successes),
            f"{round(chance, 6):z.3g}",
            "" if clever is None else f"{clever:.3g}{' ‡' * (name in SEES_MORE)}",
            ok=ok and (clever is None or name in (*SEES_MORE, *HARD) or mean >= clever),
        )
    Table("hard tasks with 80% success").row(f"{solved} of {len(HARD)}", ok=solved >= 8)


def algorithms():
    print(study("algorithms")[0])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (transfer, demo, presets, algorithms)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=[*parts])
    parser.add_argument("--out", type=Path, default=Path("runs"))
    OUT = (arguments := parser.parse_args()).out
    describe_machine("vmas")
    covey.train("navigation", steps=1000, verbose=False)  # Pays for the imports and the compiling.
    for part in arguments.parts:
        parts[part]()
    finish()

"""DreamerV3: python benchmarks/dreamer.py [masks] [classic] [memory] [speed]

Settings are the defaults. Scores are over fresh episodes, with deterministic actions.

masks: the best action is illegal in most steps. The error rates are means over the last tenth of the run.
memory: the answer must repeat a cue. Chance scores 0. It takes 2 gradient steps for each step of the envs.
classic: it stops at the first evaluation, of 16 episodes, that is well past the target, and is scored on 100 others.
speed: needs RLlib, so run it through tests/support/offline.sh. Both sides train their XS model on CartPole-v1, with 16
    sequences of 64 steps and 15 imagined steps from each of those. They take turns, and each figure is a median.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import SEEDS, Table, describe_machine, finish, speed_up, thread_counts, timed_training

import covey

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.envs import Recall
from tests.support.learners import Bonus, replayed, trained


def masks():
    table = Table("masks in imagination", "seconds", "return on each seed, of 28", "false legal", "false illegal")
    for masked in (True, False):
        scores, errors = [], {"false_legal": [], "false_illegal": []}
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as out:
                settings = {"imagine_masks": masked}
                policy, seconds = timed_training(Bonus, "dreamer", steps=24_000, seed=seed, algo_args=settings, out=out)
                rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()[-10:]]
            scores.append(covey.evaluate(policy, Bonus, deterministic=True, episodes=200).return_mean)
            for name, rates in errors.items():
                rates.append(statistics.mean(row[f"agents/{name}"] for row in rows))
        worst = [max(rates) for rates in errors.values()]
        cells = seconds, ", ".join(f"{score:.3g}" for score in scores), *(f"at most {rate:.2%}" for rate in worst)
        table.row("on" if masked else "off", *cells, ok=not masked or (min(scores) >= 25 and max(worst) < 0.01))


def reach(table, label, env, target, stop_at, **settings):
    for seed in SEEDS:
        rows = []
        plan = {"eval_every": 2500, "eval_episodes": 16, "target_return": stop_at, "algo_args": settings}
        callbacks = [lambda row, _, rows=rows: rows.append(row)]
        policy, seconds = timed_training(env, "dreamer", steps=50_000, seed=seed, callbacks=callbacks, **plan)
        score = covey.evaluate(policy, env, deterministic=True, episodes=100, seed=1000).return_mean
        table.row(label, seed, f"{rows[-1]['steps']:,}", seconds, f"{score:.3g}", ok=score >= target)


def classic():
    table = Table("env", "seed", "steps", "seconds", "return")
    reach(table, "CartPole-v1", "gym:CartPole-v1", 400, 470)
    reach(table, "Pendulum-v1", "gym:Pendulum-v1", -300, -200)


def memory():
    table = Table("env", "seed", "steps", "seconds", "return")
    reach(table, "recalling a cue after 3 steps", Recall, 0.95, 1, updates_per_step=2)


def covey_update():
    settings = {"model_size": "xs", "sequence_length": 64, "minibatch_size": 16 * 64, "imagined_starts": None}
    settings |= {"imagined_steps": 15, "warmup_steps": 10**6}
    *_, trainer = trained("gym:CartPole-v1", "dreamer", 2048, 16, settings)
    return lambda: trainer.learners[0].update(trainer.algorithm, [lambda: replayed(trainer)], report=False)


def rllib_update():
    from ray.rllib.algorithms.dreamerv3 import DreamerV3Config

    config = DreamerV3Config().environment("CartPole-v1").env_runners(num_env_runners=0)
    config = config.training(model_size="XS", batch_size_B=16, batch_length_T=64, horizon_H=15, training_ratio=1)
    algorithm = config.build_algo()
    updates, original = [], algorithm.learner_group.update
    algorithm.learner_group.update = lambda *a, **k: updates.append((a, k)) or original(*a, **k)
    algorithm.training_step()
    arguments, keywords = updates[-1]
    return lambda: original(*arguments, **keywords)


def speed():
    import ray

    ray.init(num_cpus=4, include_dashboard=False)
    sides, seconds = {"covey": covey_update(), "RLlib": rllib_update()}, {}
    for _ in range(4):  # The first turn is left out.
        for threads in thread_counts():
            torch.set_num_threads(threads)
            for side, update in sides.items():
                start = time.perf_counter()
                update()
                seconds.setdefault((side, threads), []).append(time.perf_counter() - start)
    ray.shutdown()
    ours, theirs = (1 / min(statistics.median(t[1:]) for (s, _), t in seconds.items() if s == side) for side in sides)
    table = Table("covey, updates a second", "RLlib", "ratio")
    table.row(f"{ours:.2f}", f"{theirs:.2f}", speed_up(ours / theirs), ok=ours >= 2 * theirs)


if __name__ == "__main__":
    describe_machine("gymnasium")
    for part in sys.argv[1:] or ("masks", "classic", "memory"):
        {"masks": masks, "classic": classic, "memory": memory, "speed": speed}[part]()
    finish()

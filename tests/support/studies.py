"""Studies whose runs have logs and scores that are given, so that a report's figures are known beforehand."""

import json

import numpy as np

import covey
from covey.experiments.cells import Record
from covey.experiments.scores import TEAM_METRIC, Scores
from covey.training.run import Run

OURS = "Ours (λ=0.1), a_b & 5% <b>"


def add_run(folder, method, task, seed, score, *, steps=40, evaluations=(), curve=None, team=False):
    """`curve` gives the return at a share of the steps. Training logs 1 less, every tenth of the way.

    `evaluations` are steps. The run is a real one, but with one round, whatever its `steps`.
    """
    run, curve = Run(folder / f"{len([*folder.glob('*')]):03}"), curve or (lambda share: score * share)
    settings = {"eval_every": evaluations[0], "eval_episodes": 1} if evaluations else {}
    keywords = {
        "num_envs": min(1 + steps // 200, 10_000),
        "algo_args": {"rollout_steps": 2, "epochs": 1},
        "preset": "none",
    }
    keywords |= {"env_args": {"max_steps": 2}, "callbacks": [lambda *_: True], "verbose": False}
    covey.train("simple", out=run.path, seed=seed, steps=steps, **settings, **keywords)
    names = ["return_mean", *[TEAM_METRIC] * team]
    rows = {at: {name: curve(at / steps) - 1 for name in names} for at in range(steps // 10, steps + 1, steps // 10)}
    for at in evaluations:
        rows[at] = rows.get(at, {}) | {f"eval/{name}": curve(at / steps) for name in names}
    (run.path / "metrics.jsonl").write_text("".join(json.dumps({"steps": at} | rows[at]) + "\n" for at in sorted(rows)))
    run.checkpoints()[-1].rename(run.path / "checkpoints" / f"step-{steps:012}.safetensors")
    scores = Scores(figures=dict.fromkeys(names, score), returns=[score] * 200, contest=False, trial_return=score)
    Record(grid={"method": method, "task": task}, steps=steps, planned=steps, scores=scores).write(run)


def add_study(folder):
    """Two methods with three seeds. The tasks `Short` and `Team` have 40 steps, and `Long` has 100.

    A run's score is 10 times its task's number, plus its seed, plus 5 for `OURS`.
    """
    for number, (task, steps, every) in enumerate((("Short", 40, 10), ("Long", 100, 20), ("Team", 40, 10)), 1):
        for method, lead in (("Base", 0), (OURS, 5)):
            for seed in range(3):
                given = {"steps": steps, "evaluations": np.arange(every, steps + 1, every).tolist()}
                add_run(folder, method, task, seed, 10 * number + seed + lead, team=task == "Team", **given)
    return folder

"""From a tree of folders to finished runs, each with a fresh score."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from covey.api import envs, provenance, trained_on
from covey.api.env_resolution import ResolvedEnv, is_safe_name
from covey.api.loading import load
from covey.experiments import scores
from covey.experiments.cells import Record
from covey.experiments.scores import TEAM_METRIC, Scores
from covey.policy.config import RunConfig
from covey.policy.facade import Policy
from covey.training.checkpointer import changes
from covey.training.metrics import Row
from covey.training.run import Run
from covey.util import options, seeds, shell


@dataclass(frozen=True, kw_only=True)
class Trained:
    """A run that has finished."""

    run: Run
    config: RunConfig
    steps: int
    """As many as it took, which may be fewer than it planned."""
    grid: Mapping[str, Any]
    """Its place in a sweep, but for the seed."""
    number: int
    """In the order of that sweep."""
    ways: Mapping[bool, Scores]
    """Its scores, by whether they are deterministic."""
    scores: Scores
    """The one of those that counts."""
    provenance: Mapping[str, str]

    @functools.cached_property
    def rows(self) -> list[Row]:
        return self.run.rows()

    @property
    def has_team_return(self) -> bool:
        """Not if its env gained one after it was trained, so that it has no curve; nor against an opponent."""
        if TEAM_METRIC not in self.scores.figures or self.scores.contest:
            return False
        logged = {name for row in self.rows for name, value in row.items() if value is not None}
        return TEAM_METRIC in logged or "return_mean" not in logged

    def figure(self, metric: str) -> float | None:
        """From the fresh episodes; or for a metric that they do not give, such as a loss, the last that was logged."""
        if (name := metric.removeprefix("eval/")) in self.scores.figures:
            return self.scores.figures[name]
        if metric == "eval/best_return":
            raise ValueError("eval/best_return is from the episodes that chose the best weights. Use return_mean")
        return next((row[metric] for row in reversed(self.rows) if row.get(metric) is not None), None)


def gather(
    runs: Sequence[Run], episodes: int, code: Mapping[str, Any], notes: list[str], deterministic: bool | None = None
) -> list[Trained]:
    """`notes` gains a line for each that is left out."""
    found = []
    for run in runs:
        try:
            found.append(_trained(run, episodes, code, notes, deterministic))
        except (ValueError, FloatingPointError) as error:
            notes.append(f"{run.path} is left out: {error}")
    if not found:
        more = f"\n... and {len(notes) - 3} more" * (len(notes) > 3)
        raise ValueError("there is no run to report on.\n" + "\n".join(notes[:3]) + more)
    parents = [each.run.path.parent for each in found]
    return sorted(found, key=lambda each: (parents.index(each.run.path.parent), each.number))


def having(metric: str, runs: Sequence[Trained], notes: list[str]) -> list[Trained]:
    found = [each for each in runs if each.figure(metric) is not None]
    if not found:
        known = [name for each in runs for names in (each.scores.figures, *each.rows) for name in names]
        raise options.unknown("metric", metric, dict.fromkeys(known))
    lacking = [each for each in runs if each.figure(metric) is None]
    for env in dict.fromkeys(each.config.env for each in lacking):
        count = sum(each.config.env == env for each in lacking)
        notes.append(f"{count} of the runs on {env} are left out: they have no {metric}")
    if any(metric.removeprefix("eval/") not in each.scores.figures for each in found):
        notes.append(f"Evaluation does not give {metric}, so a run's score is the last value that it logged")
    return found


def reopened(run: Run, config: RunConfig, code: Mapping[str, Any]) -> tuple[Policy, ResolvedEnv]:
    """Its policy and env. Whatever is the user's own comes from `code`, since nothing that a run names is imported."""
    needed = {each.name: each.code for each in config.own_code(needed=True)}
    own_env = None if is_safe_name(config.env) else config.env.rpartition(":")[2]
    needed |= {own_env: config.env} if own_env else {}
    if flags := shell.command_line(*shell.code_flags({name: at for name, at in needed.items() if name not in code})):
        raise ValueError(f"it uses your own code, which is imported only if you name it: {flags}, or code= in Python")
    policy = load(run.path, code={each.name: code[each.name] for each in config.own_code() if each.name in code})
    return policy, trained_on.env_for(policy, config.env if own_env is None else code[own_env])


def _trained(run: Run, episodes: int, code: Mapping[str, Any], notes: list[str], deterministic: bool | None) -> Trained:
    record = Record.of(run)
    if record.steps is None and record.error is not None:
        raise ValueError(f"it failed, with {record.error}")
    if not run.begun:
        raise ValueError("it has not begun")
    config, steps = run.config(), run.saved_steps() or 0
    if steps < config.steps and record.steps is None and not _met_target(run, config):
        raise ValueError(f"it has trained for only {steps:,} of its {config.steps:,} steps")
    wanted = [True, False] if deterministic is None else [deterministic]
    ways = {way: each for way, each in record.ways.items() if way in wanted and len(each.returns) == episodes}
    if not ways:
        policy, env = reopened(run, config, code)
        ways = scores.score(policy, env, episodes, "report", wanted)
        with envs.opened(env, seed=seeds.derived(config.seed, "report"), eager=True) as batch:
            now = provenance.of_env(replace(config, env_args=envs.arguments_of(batch)), env, batch)
        if changed := changes(run.provenance(), now):  # of the env's code, version and files
            notes.append(f"{run.path} is scored on its env as that is now, but {changed[0]} has changed since")
    grid = {key: value for key, value in record.grid.items() if key != "seed"}
    return Trained(
        run=run,
        config=config,
        steps=min(steps, config.steps),
        grid=grid,
        number=record.number,
        ways=ways,
        scores=next(iter(ways.values())),
        provenance=run.provenance(),
    )


def _met_target(run: Run, config: RunConfig) -> bool:
    target = config.plan.get("target_return")
    reached = [best for row in run.rows() if (best := row.get("eval/best_return")) is not None]
    return target is not None and bool(reached) and reached[-1] >= target

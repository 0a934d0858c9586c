"""What a run depends on that its configuration cannot hold: the user's code and maps, and where it is evaluated."""

import functools
import json
import sys
from collections.abc import Sequence
from typing import Any

from covey.api import envs, tasks, trained_on
from covey.api.env_resolution import ResolvedEnv, resolve_env
from covey.core.env import Env
from covey.policy.config import RunConfig
from covey.policy.facade import Policy, mapping_of
from covey.sim import Scenario
from covey.util import data_files, digests, files, options, references

VERSION = "the scenario's version"


def provenance(
    config: RunConfig, env: ResolvedEnv, batch: Env, eval_env: Any, arena: Env | None, opponent: Any, curriculum: Any
) -> dict[str, str]:
    """Digests, by what to call each if it changes. `batch` and `arena` were made from `env` and `eval_env`."""
    sources = [("eval_opponent", None if isinstance(opponent, Policy) else opponent)]
    sources += [("curriculum", curriculum)] * (curriculum is not None)
    for name, spec in config.policies.items():
        sources += [(f"policy {name!r}", each.source) for each in spec.components() if each.code]
    found = {"eval_env": ""}
    if eval_env is not None and arena is not None:
        sources.append(("eval_env", source := _source(resolve_env(eval_env), arena)))
        settings = sorted(map(repr, envs.arguments_of(arena).items()))
        found["eval_env"] = digests.summary((source, arena.step_limit(), *settings))
    if isinstance(opponent, Policy):
        found["eval_opponent"] = files.checksum(mapping_of(opponent).weights())
    return of_env(config, env, batch) | found | _of_code(sources)


def of_env(config: RunConfig, env: ResolvedEnv, batch: Env) -> dict[str, str]:
    """The part that tells the run's task."""
    origin, scenario = resolve_env(batch).origin, getattr(batch, "scenario", None)
    task, bound = tasks.description(config, batch), references.to_data(trained_on.bound_keywords(origin.given))
    found = {tasks.TASK: json.dumps(task), trained_on.BOUND: json.dumps(bound)}
    for name, option in task["options"].items():
        found |= {f"the file in {name}": digest} if (digest := " ".join(tasks.files_in(option))) else {}
    if isinstance(scenario, Scenario) and "version" not in options.fields(scenario):
        found[VERSION] = str(scenario.version)
    found |= {f"the map {team!r}": repr(shape) for team, shape in tasks.maps_of(batch).items()}
    functions = tuple(filter(callable, {**options.values(scenario), **origin.args}.values()))
    named = data_files.named_in(made_by := _source(env, batch))
    found |= {f"the file {name!r} in the env": digest for name, digest in named.items()}
    return found | _of_code([("the env", made_by), ("the env's options", functions)])


def _of_code(sources: Sequence[tuple[str, Any]]) -> dict[str, str]:
    found, python = {}, "{}.{}".format(*sys.version_info)
    for role, source in sources:
        if isinstance(source, functools.partial):
            found[f"the arguments of {references.named(source).__name__} in {role}"] = digests.summary(source)
        found |= {f"the code of {name} in {role}|{python}": each for name, each in digests.digests(source).items()}
    return found


def _source(env: ResolvedEnv, made: Env) -> Any:
    """The class, function or object behind the env that was `made`."""
    scenario = getattr(made, "scenario", None)
    return env.code() if scenario is None else references.named(scenario)

"""What `evaluate`, `record` and `covey play` share: a policy in any of its forms, and the env that goes with it."""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from covey.api import envs
from covey.api.loading import load
from covey.core.env import Env, heuristic_of, passing_illegal
from covey.core.step import Step
from covey.policy.assignment import as_player
from covey.policy.config import RunConfig
from covey.policy.facade import Policy, mapping_of
from covey.policy.specs import HEURISTIC, RANDOM
from covey.training import evaluation
from covey.training.matches import Entrant
from covey.training.run import Run

Act: TypeAlias = Callable[[Step], Any]
AnyPolicy: TypeAlias = Policy | Act | Literal["random", "heuristic"] | str | os.PathLike[str]


def resolve(
    policy: AnyPolicy, env: Any, env_args: Mapping[str, Any] | None
) -> tuple[Any, Any, Mapping[str, Any] | None]:
    """The three again: a run is loaded, and a missing env is the one that the policy was trained on."""
    if policy not in (RANDOM, HEURISTIC) and isinstance(policy, str | os.PathLike):
        policy = load(policy)
    if policy not in (RANDOM, HEURISTIC) and not callable(policy):
        raise ValueError(
            f"policy must be a Policy, a run's folder, 'random', 'heuristic' or a function, got {policy!r}"
        )
    if env is not None:
        discrete = isinstance(policy, Policy) and mapping_of(policy).config.env_args.get("continuous_actions") is False
        return policy, env, envs.preferring_choices(env, env_args) if discrete else env_args
    if not isinstance(policy, Policy):
        raise ValueError("only a policy that covey trained can do without env")
    env = mapping_of(policy).config.env
    if not envs.is_safe_name(env):
        raise ValueError(f"this policy was trained on your own code, so give it again: env={env!r}")
    return policy, env, saved_arguments(policy, env, env_args)


def opponent(choice: Any) -> Any:
    """With a run's folder loaded."""
    is_run = isinstance(choice, os.PathLike) or (isinstance(choice, str) and choice not in (RANDOM, HEURISTIC))
    if is_run and not Run(choice).path.is_dir():
        raise ValueError(
            f"an opponent is 'random', 'heuristic', a covey.Policy, a function or a run's folder, but there is no folder {os.fspath(choice)!r}"
        )
    return load(choice) if is_run else choice


def opponents(policies: Any) -> Any:
    """For a map of groups or agents to opponents. A run is loaded once, so that it plays its agents together."""
    if not isinstance(policies, Mapping):
        return policies
    loaded = {choice: opponent(choice) for choice in policies.values() if isinstance(choice, str | os.PathLike)}
    return {key: loaded[each] if isinstance(each, str | os.PathLike) else each for key, each in policies.items()}


def for_training(policies: Any, env: Env, resumed: RunConfig | None, out: Any) -> tuple[Any, bool]:
    """`policies` with its paths loaded, and whether "heuristic" there is the scenario's. Other text is a name."""
    if not isinstance(policies, Mapping):
        return policies, False
    is_path = {k: isinstance(v, os.PathLike) or (isinstance(v, str) and _is_path(v)) for k, v in policies.items()}
    names = {choice for key, choice in policies.items() if isinstance(choice, str) and not is_path[key]} - {RANDOM}
    names -= {name for name, spec in resumed.policies.items() if spec.learns} if resumed else set()
    has_heuristic = False
    for name in sorted(names):
        advice = None
        if name == HEURISTIC:
            try:
                has_heuristic = heuristic_of(env) is not None
            except ValueError as error:
                advice = f"It cannot be an opponent: {error}"
        elif name.strip().lower() in (RANDOM, HEURISTIC):
            advice = f"For the opponent, write {name.strip().lower()!r}"
        elif name and Run(name).begun and (out is None or Run(name).path.resolve() != Run(out).path.resolve()):
            advice = f"To play against the run in that folder, write {'./' + name!r}"
        if advice:
            warnings.warn(f"a new policy called {name!r} will be trained. {advice}", stacklevel=1)
    return {**policies, **opponents({key: choice for key, choice in policies.items() if is_path[key]})}, has_heuristic


def _is_path(text: str) -> bool:
    return "/" in text or (os.sep in text and Run(text).begun)


def entrant(choice: Any, env: Env) -> Entrant:
    """Who would play each agent for an opponent."""
    return {name: [as_player(choice, group, i) for i in range(group.size)] for name, group in env.groups.items()}


def saved_arguments(policy: Policy, env: Any, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """As `envs.arguments_again`. Only the caller may ask for processes: covey never saves that."""
    arguments = envs.arguments_again(env, mapping_of(policy).config, given)
    if "processes" in arguments.keys() - (given or {}).keys() and not envs.is_simulated(env):
        raise ValueError("this run's config.json is damaged: processes cannot be among its env_args")
    return arguments


def actor(policy: Any, env: Env, seed: int, *, deterministic: bool = True) -> Act:
    """A function from each step to actions. A `Policy` is left as it was."""
    if isinstance(policy, Policy):
        evaluation.require_fit(mapping := mapping_of(policy), env)
        fork = Policy(mapping.fork(seed, masked=mapping.config.use_masks))
        return lambda step: fork(step, deterministic=deterministic)
    if callable(policy):
        return policy  # type: ignore[no-any-return]
    choose = env.sample_actions if policy == RANDOM else heuristic_of(env)
    return lambda _: choose()


def admitting(policy: Any, env: Env) -> contextlib.AbstractContextManager[Any]:
    """While it lasts, `env` takes the illegal actions of a policy that was trained without masks."""
    unmasked = isinstance(policy, Policy) and not mapping_of(policy).config.use_masks
    return passing_illegal(env) if unmasked else contextlib.nullcontext()

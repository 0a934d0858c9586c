"""What `evaluate`, `record` and `covey play` share: a policy in any of its forms, and the env that goes with it."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, TypeGuard

from covey.api import trained_on
from covey.api.env_resolution import ResolvedEnv
from covey.api.loading import load
from covey.core.env import Env, passing_illegal
from covey.core.step import Step
from covey.policy.facade import Policy, mapping_of
from covey.policy.specs import HEURISTIC, RANDOM
from covey.training import evaluation

Act: TypeAlias = Callable[[Step], Any]
AnyPolicy: TypeAlias = Policy | Act | Literal["random", "heuristic"] | str | os.PathLike[str]


def is_run(choice: Any) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(choice, os.PathLike) or (isinstance(choice, str) and choice not in (RANDOM, HEURISTIC))


def resolve(policy: AnyPolicy, env: Any, env_args: Mapping[str, Any] | None) -> tuple[Any, ResolvedEnv]:
    """A run is loaded, and what is missing of the env is as the policy was trained."""
    if is_run(policy):
        policy = load(policy)
    if policy not in (RANDOM, HEURISTIC) and not callable(policy):
        raise ValueError(
            f"policy must be a Policy, a run's folder, 'random', 'heuristic' or a function, got {policy!r}"
        )
    return policy, trained_on.env_for(policy, env, env_args, keep_fields=True)


def actor(policy: Any, env: Env, seed: int, *, deterministic: bool = True) -> Act:
    """A function from each step to actions. A `Policy` is left as it was."""
    if isinstance(policy, Policy):
        evaluation.require_fit(mapping := mapping_of(policy), env)
        fork = Policy(mapping.fork(seed, masked=mapping.config.use_masks))
        return lambda step: fork(step, deterministic=deterministic)
    if callable(policy):
        return policy  # type: ignore[no-any-return]
    choose = env.sample_actions if policy == RANDOM else env.heuristic()
    return lambda _: choose()


def admitting(policy: Any, env: Env) -> contextlib.AbstractContextManager[Any]:
    """While it lasts, `env` takes the illegal actions of a policy that was trained without masks."""
    unmasked = isinstance(policy, Policy) and not mapping_of(policy).config.use_masks
    return passing_illegal(env) if unmasked else contextlib.nullcontext()

"""`record`."""

import base64
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from covey.api import envs, opponents, players
from covey.api.evaluation import trials
from covey.core.env import Env
from covey.core.picture import View
from covey.policy.facade import Policy, mapping_of
from covey.render import files
from covey.render.camera import Camera, Shot
from covey.training.evaluation import prefers_greedy
from covey.util import options

_USUAL_STEPS, _USUAL_TRAIL, _USUAL_FPS = 200, 20, 30.0
_SPEED_UP, _FASTEST_FPS = 2, 50.0
_EPISODES = 40  # It chooses how to act as an evaluation of so many would.


@dataclass(frozen=True)
class Recording:
    path: Path
    deterministic: bool | None
    """As in `Result`."""

    def _repr_html_(self) -> str:
        data, suffix = base64.b64encode(self.path.read_bytes()).decode(), self.path.suffix.lower()[1:]
        if suffix == "mp4":
            return f'<video controls autoplay loop muted src="data:video/mp4;base64,{data}"></video>'
        return f'<img alt="A policy at play" src="data:image/{suffix};base64,{data}">'


def record(
    policy: players.AnyPolicy,
    env: Any = None,
    *,
    out: str | os.PathLike[str],
    steps: int | None = None,
    num_envs: int | None = None,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    deterministic: bool | None = None,
    fps: float | None = None,
    size: int = 512,
    view: tuple[float, float] | View | None = None,
    follow: str | None = None,
    trail: int | None = None,
    opponent: Any = None,
    side: str | None = None,
) -> Recording:
    """Write a video or a picture of a policy at play. It needs no display, and a notebook shows what it returns.

    Args:
        policy: As in `covey.evaluate`.
        env: As in `covey.evaluate`.
        out: A file that ends in ``.mp4``, ``.gif`` or ``.png``.
        steps: How many to take; by default 200, or none for a PNG, which shows the last.
        num_envs: How many envs to show, in a grid; by default 1.
        seed: Decides the episodes, and any random actions.
        env_args: Keywords for `covey.make`.
        deterministic: As in `covey.evaluate`.
        fps: Steps per second of video; by default a scenario plays at twice its real speed.
        size: As in `Env.render`.
        view: As in `Env.render`.
        follow: As in `Env.render`.
        trail: As in `Env.render`; by default 20 for a scenario.
        opponent: As in `covey.evaluate`. It plays all but one side.
        side: A group or agent on that side; by default the first that the policy has learned to play.
    """
    path = files.destination(out, files.MOVING + files.STILL)
    still = path.suffix.lower() in files.STILL
    steps = options.read("steps", (0 if still else _USUAL_STEPS) if steps is None else steps, int, least=0)
    fps = options.read("fps", fps, float | None, above=0, most=1000)
    seed, deterministic = options.read_seed(seed), options.read("deterministic", deterministic, bool | None)
    policy, env = players.resolve(policy, env, env_args)
    if (opponent := opponents.loaded(opponent)) is None and side is not None:
        raise ValueError("side needs an opponent")
    eager = not (isinstance(policy, Policy) and mapping_of(policy).config.compiled)  # Or else its kernels are cached.
    greedy = deterministic is not False
    if deterministic is None and isinstance(policy, Policy) and steps:
        greedy = prefers_greedy(*trials(policy, env, _EPISODES, opponent))
    with envs.opened(env.drawable(), num_envs=num_envs, seed=seed, eager=eager) as batch:
        shot = options.build(Shot, {"size": size, "view": view, "follow": follow, "trail": usual_trail(batch, trail)})
        shown = range(1 if num_envs is None else batch.num_envs)
        act = players.actor(policy, batch, seed, deterministic=greedy)
        if opponent is not None:
            ours = opponents.own_side(policy, batch, side)
            act = opponents.facing(act, ours, opponent, batch, seed, deterministic=bool(deterministic))
        usual_fps = min(_SPEED_UP / batch.dt, _FASTEST_FPS) if batch.dt else _USUAL_FPS
        with players.admitting(policy, batch):
            files.write(path, _images(batch, act, seed, steps, shown, shot, still), fps or usual_fps)
    return Recording(path.absolute(), greedy if isinstance(policy, Policy) else None)


def usual_trail(env: Env, given: Any) -> Any:
    return (_USUAL_TRAIL if env.dt else 0) if given is None else given


def _images(
    env: Env, act: players.Act, seed: int, steps: int, shown: range, shot: Shot, only_last: bool
) -> Iterator[np.ndarray]:
    camera, step = Camera(), env.reset(seed=seed)
    for _ in range(steps):
        if only_last:
            camera.watch(env, shown, shot)
        else:
            yield camera(env, shown, **options.values(shot))
        step = env.step(act(step))
    yield camera(env, shown, **options.values(shot))

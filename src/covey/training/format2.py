"""Reading the files of formats 1 and 2 as those of format 3. Nothing on disk is rewritten."""

import re
from collections.abc import Mapping, Sequence

from covey.training.metrics import Row
from covey.util.tensor_files import Stream

_OF_EPISODES = re.compile(r"return_mean|length_mean|success_rate|info/.*|(?!eval/).*/(return|reward/.*)")


def checkpoint(streams: Mapping[str, Stream]) -> dict[str, Stream]:
    """A scenario's snapshot does not say who has taken part in the episode, so that is taken to be the living."""
    alive = {name: stream for name, stream in streams.items() if re.fullmatch(r"workers/\d+/env/inner/alive", name)}
    return {name.removesuffix("alive") + "joined": stream for name, stream in alive.items()} | dict(streams)


def rows(logged: Sequence[Row], num_envs: int) -> list[Row]:
    """Their means were over the first episodes to end, so they start once as many have ended as there are envs."""
    start = next((i for i, row in enumerate(logged) if (row.get("episodes") or 0) >= num_envs), 0)
    early = [{key: None if _OF_EPISODES.fullmatch(key) else x for key, x in row.items()} for row in logged[:start]]
    return [*early, *logged[start:]]

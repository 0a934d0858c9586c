"""The multi-robot warehouse, with the rules and the task names of rware 2.0."""

import re
from typing import Any

from covey.scenarios.family import Family
from covey.scenarios.rware.game import RobotWarehouse

SIZES = {"tiny": (1, 3), "small": (2, 3), "medium": (2, 5), "large": (3, 5)}  # rows and columns of blocks of shelves
REQUESTS_PER_ROBOT = {"": 1, "-easy": 2, "-hard": 0.5}
OBSERVATIONS = {None: "flattened", "img": "image", "imgdict": "image_dict"}
REWARDS = {"indiv": "individual", "global": "global", "twostage": "two_stage"}

_VIEW = r"(?:(?P<image>img|imgdict)-)?(?P<upright>Nd-)?(?:(?P<range>\d+)s-)?"
_SIZED = _VIEW + rf"(?P<size>{'|'.join(SIZES)})-(?:(?P<height>\d+)h-)?(?P<robots>\d+)ag(?P<difficulty>|-easy|-hard)"
_SPELLED_OUT = _VIEW + r"(?P<rows>\d+)x(?P<columns>\d+)-(?P<height>\d+)h-(?P<robots>\d+)ag-(?P<requests>\d+)req-"
_SPELLED_OUT += f"(?P<reward>{'|'.join(REWARDS)})"


def find(task: str) -> RobotWarehouse | None:
    """The task of a name such as ``tiny-2ag``, ``img-Nd-2s-small-4h-4ag-hard`` or ``2x3-8h-4ag-2req-global``."""
    settings: dict[str, Any]
    if name := re.fullmatch(_SIZED, task):
        rows, columns = SIZES[name["size"]]
        settings = {"request_queue_size": int(int(name["robots"]) * REQUESTS_PER_ROBOT[name["difficulty"]])}
    elif name := re.fullmatch(_SPELLED_OUT, task):
        rows, columns = int(name["rows"]), int(name["columns"])
        settings = {"request_queue_size": int(name["requests"]), "reward_type": REWARDS[name["reward"]]}
    else:
        return None
    settings |= {"observation_type": OBSERVATIONS[name["image"]], "image_observation_directional": not name["upright"]}
    return RobotWarehouse(
        shelf_rows=rows,
        shelf_columns=columns,
        column_height=int(name["height"] or 8),
        n_agents=int(name["robots"]),
        sensor_range=int(name["range"] or 1),
        **settings,
    )


FAMILY = Family(
    "RWARE: robots fetch shelves in a warehouse.",
    (
        "tiny-2ag",
        "tiny-4ag",
        "tiny-2ag-hard",
        "tiny-4ag-hard",
        "small-4ag",
        "small-4ag-hard",
        "medium-6ag",
        "large-8ag",
    ),
    find,
)

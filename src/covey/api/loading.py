"""`load`."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from covey.core import nested, options
from covey.core.resources import find_device
from covey.training.policy import Policy, load_module
from covey.training.run import Run


def load(
    run: str | os.PathLike[str],
    *,
    code: Mapping[str, Any] | None = None,
    best: bool = True,
    device: str | torch.device = "cpu",
) -> Policy:
    """The policy of a run. This reads only data: it imports nothing that the run names.

    Args:
        run: Its folder.
        code: Your own connectors, encoders and scripted opponents, by the name of their class or function.
        best: If the run was evaluated as it trained, take the weights that did best rather than the last.
        device: Where the policy runs.
    """
    if not isinstance(code, Mapping | None):
        raise ValueError(f"code must map names to classes or functions, got {code!r}")
    folder = Run(run)
    config, checkpoint = folder.config(code), folder.read_checkpoint()
    wanted = [piece.name for role in config.roles.values() for piece in role.pieces() if piece.code]
    for name in (code or {}).keys() - wanted:
        raise options.unknown("name in code:", name, wanted)
    config.require_code()
    policy = Policy(config, find_device(device))
    weights = nested.under("best", checkpoint) if options.read("best", best, bool) else {}
    load_module(policy._modules, weights or nested.under("policy", checkpoint))
    return policy

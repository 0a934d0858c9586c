"""`load`."""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch

from covey.api.trained_on import BACKGROUNDS, BOUND, Background
from covey.policy.facade import Policy
from covey.policy.mapping import PolicyMapping
from covey.training.periodic_evaluation import best_weights
from covey.training.run import Run
from covey.util import options
from covey.util.resources import checking_tensors, find_device
from covey.util.torch_mode import standard_mode


@standard_mode(gradients=True)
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
        code: Your own algorithm, connectors, encoders and scripted opponents, by the name of their class or function.
        best: If the run was evaluated as it trained, take the weights that did best rather than the last.
        device: Where the policy runs.
    """
    if not isinstance(code, Mapping | None):
        raise ValueError(f"code must map names to classes or functions, got {code!r}")
    folder = Run(run)
    config, checkpoint = folder.config_to_build(code or {}), folder.read_weights()
    with checking_tensors():
        mapping = PolicyMapping(config, find_device(device))
    mapping.load_weights(*best_weights(checkpoint, best=options.read("best", best, bool)))
    policy, bound = Policy(mapping), json.loads(folder.provenance().get(BOUND, "{}"))
    BACKGROUNDS[policy] = Background(folder.started_in().resolve(), bound)
    return policy

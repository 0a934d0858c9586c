"""`export`."""

import os
from collections.abc import Sequence
from typing import Literal

from covey.api.loading import load
from covey.policy.export import to_onnx
from covey.policy.facade import Policy, mapping_of
from covey.render import files
from covey.util import options, seeds
from covey.util.torch_mode import standard_mode


@standard_mode(gradients=True)
def export(
    policy: Policy | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    group: str | None = None,
    outputs: Sequence[str] = (),
) -> None:
    """Write one ONNX file that gives a policy's deterministic actions, with its connectors, masks and memory inside.

    Args:
        policy: A `Policy`, or the folder of a run.
        out: A file that ends in ``.onnx``.
        group: The group or agent whose network to take, if there are several.
        outputs: More to give beside the action, as in `Policy.inspect`: any of probs, mean, std and value.
    """
    extras = options.read("outputs", outputs, tuple[Literal["probs", "mean", "std", "value"], ...])
    path = files.destination(out, (".onnx",))
    policy = policy if isinstance(policy, Policy) else load(policy)
    with seeds.initializing(0, "export"):
        data = to_onnx(mapping_of(policy), group, extras)
    with files.drafting(path) as draft:
        draft.write_bytes(data)

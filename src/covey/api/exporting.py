"""`export`."""

import os

from covey.api.loading import load
from covey.core import seeds
from covey.render import files
from covey.training.export import to_onnx
from covey.training.policy import Policy


def export(policy: Policy | str | os.PathLike[str], out: str | os.PathLike[str], *, group: str | None = None) -> None:
    """Write one ONNX file that gives a policy's deterministic actions, with its connectors, masks and memory inside.

    Args:
        policy: A `Policy`, or the folder of a run.
        out: A file that ends in ``.onnx``.
        group: The group or agent whose network to take, if there are several.
    """
    path = files.destination(out, (".onnx",))
    policy = policy if isinstance(policy, Policy) else load(policy)
    with seeds.initializing(0, "export"):
        data = to_onnx(policy, group)
    with files.drafting(path) as draft:
        draft.write_bytes(data)

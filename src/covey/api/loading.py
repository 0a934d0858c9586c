"""`load`."""

import os

import torch

from covey.core import nested
from covey.core.resources import find_device
from covey.training.policy import Policy
from covey.training.run import Run
from covey.training.trainer import load_module


def load(run: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> Policy:
    """The policy in a run's newest checkpoint. This reads only data: it imports nothing that the run names."""
    folder = Run(run)
    config, checkpoint = folder.config(), folder.read_checkpoint()
    policy = Policy(config, find_device(device))
    load_module(policy._modules, nested.under("policy", checkpoint))
    return policy

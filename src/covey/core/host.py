"""Bookkeeping is done in numpy, on the CPU. Its calls cost a fraction of torch's, and its sums use one thread."""

import numpy as np
import torch
from torch import Tensor


def array(tensor: Tensor) -> np.ndarray:
    """It shares the tensor's memory, if that is on the CPU."""
    return tensor.numpy() if tensor.is_cpu and not tensor.requires_grad else tensor.numpy(force=True)


def tensor(values: np.ndarray, device: torch.device) -> Tensor:
    """It is contiguous, and may share the array's memory."""
    shared = torch.from_numpy(values if values.flags.c_contiguous else values.copy())
    return shared if device.type == "cpu" else shared.to(device)


def some(flags: Tensor) -> bool:
    return bool(np.count_nonzero(flags.numpy()) if flags.is_cpu else flags.any())


def every(flags: Tensor) -> bool:
    return bool(np.count_nonzero(flags.numpy()) == flags.numel() if flags.is_cpu else flags.all())

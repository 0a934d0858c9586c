import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it as it is imported.

os.environ.setdefault("COVEY_COMPILE", "0")  # Each scenario would cost seconds. Tests of compiling ask for it.

# The tests' tensors are tiny, so more threads would only spin. Subprocesses inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    yield torch.set_num_threads
    torch.set_num_threads(1)

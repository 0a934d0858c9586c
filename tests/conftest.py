import collections
import gc
import os
from pathlib import Path

import pytest
import torch
import warp as wp
from hypothesis import settings

from covey.fused import launching
from covey.sim.kernels import adjoints
from tests.support.interpreter import Interpreter

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it as it is imported.

# The tests of what users call compile scenarios as a user's program would. The others make thousands of small worlds,
# and each would cost seconds. So they step eagerly, unless they are about compiling.
AS_FOR_A_USER = {"api", "cli", "test_docs.py"}
os.environ.setdefault("COVEY_COMPILE", "0")

# The tests' tensors are tiny, so more threads would only spin. Subprocesses inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# Optimising them takes over a minute for each form. The trick shot, in a process of its own, has them as they ship.
if not torch.cuda.is_available():
    wp.set_module_options({"optimization_level": 0}, adjoints)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    cases = collections.Counter()
    for item in items:
        if item.get_closest_marker("posix") and os.name != "posix":
            item.add_marker(pytest.mark.skip(reason="it needs POSIX"))
        if quick := item.get_closest_marker("slow_after"):
            cases[item.function] += 1
            if cases[item.function] > quick.args[0]:
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """The collector of cycles would go through all that has been imported, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton's bindings report leaks at exit.


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _compiling(request, monkeypatch):
    if request.path.relative_to(Path(__file__).parent).parts[0] in AS_FOR_A_USER:
        monkeypatch.delenv("COVEY_COMPILE")


@pytest.fixture
def graphs(monkeypatch):
    """The learner's parts are recorded and replayed as on a GPU, with no kernels."""
    monkeypatch.setattr("covey.algos.compilation.has_kernels", lambda device: False)


@pytest.fixture
def interpreter(monkeypatch):
    """Triton's kernels are used on CPU tensors, as they would be on a GPU. A run also needs `graphs`."""
    interpreter = Interpreter(monkeypatch)
    with launching.allowed():
        yield interpreter
    interpreter.finish()


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    yield torch.set_num_threads
    torch.set_num_threads(1)

"""The benchmark that needs a GPU, at tiny sizes on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_gpu_benchmark_runs():
    script, variables = Path(__file__).parents[1] / "benchmarks" / "gpu.py", os.environ | {"COVEY_COMPILE": "1"}
    shown = subprocess.run(
        [sys.executable, script, "--small"], env=variables, check=True, capture_output=True, text=True
    )
    assert shown.stdout.count("|---|\n") == 6
    assert "| 4 x 8 |" in shown.stdout
    assert "Not captured" not in shown.stdout

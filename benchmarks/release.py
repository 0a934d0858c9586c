"""Running a function in a process of its own, with today's covey or with that of the release that compiled nothing."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import covey

HERE = Path(__file__).resolve().parent
RELEASE = "4414146"
SIDES = ("today", "release")


@functools.cache
def unpacked(commit):
    folder = tempfile.TemporaryDirectory()  # The cache keeps it until the end.
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=HERE.parent)
    subprocess.run(["tar", "-x", "-C", folder.name], input=archive, check=True)
    return folder


def environment(side, threads=None):
    """For a process that has the covey of "today", of the "release", or of any commit."""
    commit = RELEASE if side == "release" else side
    source = Path(covey.__file__).parents[1] if side == "today" else Path(unpacked(commit).name, "src")
    limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)) if threads else {}
    return os.environ | limits | {"PYTHONPATH": os.pathsep.join(map(str, (source, HERE)))}


def last_line(program, *, side="today", threads=None, python=sys.executable, **variables):
    """The last thing that `program` prints, as JSON, in a new process that has that side's covey."""
    printed = subprocess.check_output([python, "-c", program], env=environment(side, threads) | variables)
    return json.loads(printed.splitlines()[-1])


def elsewhere(function, *arguments, **process):
    """What `function` returns in a new process. See `last_line`."""
    module = Path(function.__code__.co_filename).stem
    return last_line(f"import json, {module}; print(json.dumps({module}.{function.__name__}(*{arguments})))", **process)

"""Runs the examples of an earlier commit's manual on today's code: python tools/released_examples.py COMMIT [-k PAGE]

They run as `tests/test_docs.py` runs today's, beside that commit's `examples/`. Further arguments go to pytest.
An example that fails is a broken promise, unless CHANGELOG.md names the change.
"""

import filecmp
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def unpack(commit: str, folder: Path) -> None:
    archive = folder / "manual.zip"
    subprocess.run(["git", "archive", "-o", archive, commit, "README.md", "docs", "examples"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder)


def main(commit: str, *pytest_arguments: str) -> int:
    with tempfile.TemporaryDirectory() as name:
        unpack(commit, folder := Path(name))
        command = [sys.executable, "-m", "pytest", "tests/test_docs.py::test_examples_run", *pytest_arguments]
        status = subprocess.run(command, cwd=ROOT, env=os.environ | {"COVEY_TEST_MANUAL": name}).returncode
        files = sorted(path.name for path in (folder / "examples").iterdir())
        _, changed, gone = filecmp.cmpfiles(folder / "examples", ROOT / "examples", files, shallow=False)
    if changed or gone:  # The ordinary tests cover the files that are as they were.
        print(f"Changed or gone since {commit}, and run only if a page uses them:", ", ".join(changed + gone))
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)

"""These start Ray or Weights & Biases, so they run only through tests/support/offline.sh: `make test-offline`."""

import os

import pytest

from tests.offline.machines import second_machine

collect_ignore_glob = [] if os.environ.get("COVEY_OFFLINE") else ["*.py"]


@pytest.fixture(scope="session")
def there():
    """The words that run a command on a second machine."""
    with second_machine() as words:
        yield words

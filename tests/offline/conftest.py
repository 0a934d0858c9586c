"""These start Ray or Weights & Biases, so they run only through tests/support/offline.sh: `make test-offline`."""

import os

collect_ignore_glob = [] if os.environ.get("COVEY_OFFLINE") else ["*.py"]

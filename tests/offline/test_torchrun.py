import subprocess
import sys

from covey.cli.main import main
from tests.offline import machines
from tests.support.runs import assert_same_run


def test_workers_on_two_machines_train_the_run_that_they_would_on_one(there, tmp_path):
    train = ["train", "navigation", "--steps", "8000", "--num-envs", "20", "--episodes", "4", "--out", "run"]
    before, nodes = machines.bytes_received(), []
    for rank, where in enumerate(([], there)):
        (folder := tmp_path / str(rank)).mkdir()  # They share no folder.
        words = [*where, sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
        words += [f"--master-addr={machines.HERE}", "-m", "covey", *train]
        nodes.append(subprocess.Popen(words, cwd=folder, env=machines.variables()))
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert machines.bytes_received() - before > 100_000  # gradients, and its share of the checkpoint
    assert list((tmp_path / "1").iterdir()) == []
    main([*train[:-1], str(tmp_path / "alone"), "--workers", "2"])
    assert_same_run(tmp_path / "0" / "run", tmp_path / "alone")

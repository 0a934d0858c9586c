"""A child process cleans up when it is stopped, and says why when it fails."""

import functools
import operator
import os
import pickle

import gymnasium
import pytest

import covey
from covey.parallel import executors
from tests.support.envs import Counter

pytestmark = pytest.mark.slow


def test_closing_an_env_closes_its_copies_in_the_subprocess(tmp_path):
    class Noting(gymnasium.Wrapper):
        def close(self):
            with (tmp_path / "closed").open("a") as file:
                print(os.getpid(), file=file)

    covey.make(lambda: Noting(Counter()), 2, processes=1).close()
    first, second = map(int, (tmp_path / "closed").read_text().split())
    assert first == second != os.getpid()


def test_a_job_that_raises_gives_its_traceback_and_the_next_gets_a_new_process():
    jobs = [os.getpid, os.getpid, functools.partial(operator.truediv, 1, 0), os.getpid]
    with executors.processes(1) as submit:
        first, second, failed, last = [submit(pickle.dumps(job)) for job in jobs]
        assert first.result(60) == second.result(60) != last.result(60)
        with pytest.raises(ChildProcessError, match=r"(?s)Traceback.*ZeroDivisionError"):
            failed.result()

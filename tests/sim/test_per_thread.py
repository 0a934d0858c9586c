"""The form of a compiled step that has an env in each thread. It is for CUDA, but Warp runs it on a CPU too."""

import re
from unittest import mock

import pytest
import warp as wp

import covey
from covey.api.profiling import counting
from covey.sim.kernels import per_thread
from covey.sim.kernels.launch import Launch
from tests.support.grid_games import Foraging, Trails
from tests.support.runs import rows
from tests.support.stepping import GAMES, assert_steps_alike, compiled_and_eager


@pytest.fixture
def kernels(monkeypatch):
    """Those that are launched, by how many parts they have."""
    real, made = per_thread.kernel_of, {}
    monkeypatch.setattr("covey.sim.segment._executable", per_thread.PerThread)
    monkeypatch.setattr(per_thread, "kernel_of", lambda parts: made.setdefault(parts, real(parts)))
    return made


def assert_compiles_for_cuda(kernel, folder):
    (ptx,) = wp.compile_aot_module(kernel.module, arch=90, module_dir=folder, use_ptx=True)
    assert ".entry run_rows" in ptx.read_text().replace("kernel_of__locals__", "")
    return ptx.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("warehouse", {"continuous_actions": False}), ("flocking", {})])
def test_it_steps_as_eager_does_and_compiles_for_cuda(name, options, kernels, tmp_path):
    assert_steps_alike(*compiled_and_eager(name, max_steps=4, **options), 10, 1e-4)
    assert [*map(len, kernels)] == [1, 1, 2]  # to reset; to check the actions; and to step and restart
    for number, kernel in enumerate(kernels.values()):
        assert_compiles_for_cuda(kernel, tmp_path / f"{number}")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*GAMES, "connect_four"])
def test_so_does_each_game(name, kernels, tmp_path):
    assert_steps_alike(*compiled_and_eager(name, max_steps=4), 10, 1e-4)
    assert_compiles_for_cuda([*kernels.values()][-1], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("game", [lambda: Foraging(size=32, sight=13), Trails], ids=["foraging", "trails"])
def test_a_grid_takes_little_of_a_threads_own_memory(game, kernels, tmp_path):
    assert_steps_alike(*compiled_and_eager(game, max_steps=4), 10)
    ptx = assert_compiles_for_cuda([*kernels.values()][-1], tmp_path)
    assert max(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx)), default=0) < 2**15


@pytest.mark.slow
def test_in_training_the_step_is_one_launch_that_a_graph_replays(kernels, graphs, tmp_path):
    def train(compiled):
        env = covey.make("simple", 5, max_steps=6, compile=True)
        settings = {"steps": 200, "algo_args": {"rollout_steps": 4}, "out": tmp_path / f"{compiled}"}
        covey.train(env, "ppo", compile=compiled, verbose=False, **settings)
        return rows(settings["out"])

    with mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__) as launch:
        expected = train(False)
    assert launch.call_count == 1 + 40
    with counting() as counts:
        assert train(True) == expected
    assert counts.replayed > 0
    assert expected[-1]["episodes"] > 20
    assert_compiles_for_cuda(next(kernel for parts, kernel in kernels.items() if len(parts) == 4), tmp_path / "cuda")

import ctypes

import pytest
import torch

from covey.compiler.threads import openmp


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this build of torch has no OpenMP")
@pytest.mark.parametrize("count", [1, 2, 3])
def test_work_is_shared_between_as_many_of_torchs_threads_as_it_asks_for(count):
    work, number = ctypes.CFUNCTYPE(None, ctypes.c_void_p), ctypes.CFUNCTYPE(ctypes.c_int)
    start = ctypes.CFUNCTYPE(None, work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel, thread, team = (kind(address) for kind, address in zip((start, number, number), openmp(), strict=True))
    seen = []
    parallel(work(lambda data: seen.append((thread(), team(), data))), 42, count, 0)
    assert sorted(seen) == [(index, count, 42) for index in range(count)]

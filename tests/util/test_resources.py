"""How much memory is free, and how many cores, on mock cgroups and a mock GPU."""

import pytest
import torch

from covey.util import cgroups, resources
from covey.util.resources import require_memory

MB = 2**20


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        (  # Version 2 under SLURM: the limit is the job's, and the page cache would make way.
            "0::/slurm/job_7/step_0",
            {
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/memory.max": 100 * MB,
                "slurm/job_7/memory.current": 90 * MB,
                "slurm/job_7/memory.stat": f"anon 1\nactive_file {20 * MB}\ninactive_file {30 * MB}",
                "slurm/job_8/memory.max": 0,
            },
            60,
        ),
        (
            "5:cpu:/other\n4:hugetlb,memory:/slurm/job:7\n0::/",
            {
                "memory/slurm/job:7/memory.limit_in_bytes": 100 * MB,
                "memory/slurm/job:7/memory.usage_in_bytes": 90 * MB,
                "memory/slurm/job:7/memory.stat": f"inactive_file 1\ntotal_inactive_file {30 * MB}",
                "memory/slurm/memory.limit_in_bytes": 2**63,
            },
            40,
        ),
        (  # A container sees its own group as the root.
            "4:memory:/docker/abc",
            {"memory/memory.limit_in_bytes": 50 * MB, "memory/memory.usage_in_bytes": 20 * MB},
            30,
        ),
    ],
)
def test_the_limit_is_that_of_the_processs_own_cgroup_or_one_above(membership, files, free, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    require_memory(free * MB, "this")
    with pytest.raises(ValueError, match="this would need"):
        require_memory(free * MB + 1, "this")


def test_what_torch_has_cached_on_a_gpu_is_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10 * MB, 1000 * MB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 900 * MB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 200 * MB)
    require_memory(710 * MB, "this", torch.device("cuda", 0))
    with pytest.raises(ValueError, match="free on cuda:0"):
        require_memory(710 * MB + 1, "this", torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "350000 100000", "pod/box/cpu.max": "800000 100000"}, 3),
        ("3:cpuset:/x\n2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "4000", "cpu/cpu.cfs_period_us": "1000"}, 4),
        ("2:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "5000", "cpu,cpuacct/a/cpu.cfs_period_us": "1000"}, 5),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_cores_and_threads_keep_to_a_containers_quota(membership, files, cores, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda _: range(64), raising=False)
    assert resources.cores() == cores

    threads = [64]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    resources.fit_threads.__wrapped__()
    assert threads == [64]
    monkeypatch.delenv("OMP_NUM_THREADS")
    resources.fit_threads.__wrapped__()
    assert threads[-1] == cores

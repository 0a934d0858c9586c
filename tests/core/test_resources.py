"""How much memory is free, on mock cgroups and a mock GPU."""

import pytest
import torch

from covey.core import cgroups
from covey.core.resources import require_memory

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

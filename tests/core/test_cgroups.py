import pytest

from fieldwise import TooLargeError
from fieldwise.core import cgroups
from fieldwise.core.memory import require_memory

VERSION_2 = {
    "membership": "0::/slurm/job/step\n",
    "slurm/job/memory.max": f"{2**29}\n",
    "slurm/job/memory.stat": f"anon {2**27}\nfile {2**28}\n",
    "slurm/job/cpu.max": "150000 100000\n",
    "slurm/job/step/memory.max": "max\n",
    "slurm/job/step/cpu.max": "max 100000\n",
}
# In a container without a cgroup namespace, the root of the mount is the container's own group.
VERSION_1 = {
    "membership": "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n",
    "memory/memory.limit_in_bytes": f"{2**29}\n",
    "memory/memory.stat": f"cache {2**28}\ntotal_rss {2**27}\n",
    "cpu/cpu.cfs_quota_us": "150000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.fixture
def mount(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_MOUNT_POINT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_FILE", tmp_path / "membership")
    return tmp_path


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["version 1", "version 2"])
def test_limits_of_ancestor_groups_apply(mount, files):
    for name, text in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(text)
    assert cgroups.read_cpu_limit.__wrapped__() == 2
    assert cgroups.read_memory_headroom() == 2**29 - 2**27
    with pytest.raises(TooLargeError, match=r"0\.4 GB is free"):
        require_memory(2**29, "The job", "")


def test_system_without_control_groups_has_no_limits(mount):
    assert cgroups.read_cpu_limit.__wrapped__() is None
    assert cgroups.read_memory_headroom() is None

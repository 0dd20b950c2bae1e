"""The CPU and memory limits that a container or a Slurm job sets through Linux control groups.

psutil ignores control groups, and Dask reads the memory limit only at the root of the hierarchy,
where Slurm and systemd set none. A limit on any ancestor applies too, so all of them are read.
"""

import functools
import math
from pathlib import Path, PurePosixPath

_MOUNT_POINT = Path("/sys/fs/cgroup")
_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


@functools.cache
def read_cpu_limit() -> int | None:
    """Return the CPU quota of this process, rounded up to whole CPUs, or None if it has none."""
    limits = []
    for directory in _list_group_directories("cpu"):
        fields = _read_fields(directory / "cpu.max") or [
            *_read_fields(directory / "cpu.cfs_quota_us"),
            *_read_fields(directory / "cpu.cfs_period_us"),
        ]
        # An unlimited quota is "max" in version 2 and -1 in version 1.
        if len(fields) == 2 and fields[0].isdigit():
            limits.append(math.ceil(int(fields[0]) / int(fields[1])))
    return min(limits, default=None)


def read_memory_headroom() -> int | None:
    """Return the bytes left under the tightest memory limit, or None if there is no limit.

    The page cache counts as free, since the kernel reclaims it before it enforces a limit.
    """
    headrooms = []
    for directory in _list_group_directories("memory"):
        fields = _read_fields(directory / "memory.max") or _read_fields(
            directory / "memory.limit_in_bytes"
        )
        if fields and fields[0].isdigit():
            entries = _read_fields(directory / "memory.stat")
            usage = dict(zip(entries[::2], entries[1::2], strict=False))
            anonymous_bytes = int(usage.get("anon") or usage.get("total_rss") or 0)
            headrooms.append(max(int(fields[0]) - anonymous_bytes, 0))
    return min(headrooms, default=None)


def _list_group_directories(controller: str) -> list[Path]:
    """Return the directories of this process's group for ``controller``, and of its ancestors."""
    directories = []
    for line in _read_text(_MEMBERSHIP_FILE).splitlines():
        _, controllers, group_name = line.split(":", 2)
        # Version 2 has one hierarchy, whose list of controllers is empty.
        if not controllers or controller in controllers.split(","):
            root = _MOUNT_POINT / controller if controllers else _MOUNT_POINT
            group = PurePosixPath(group_name.lstrip("/"))
            directories += [root / ancestor for ancestor in (group, *group.parents)]
    return directories


def _read_fields(path: Path) -> list[str]:
    return _read_text(path).split()


def _read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

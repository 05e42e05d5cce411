"""How much of the machine's memory this process can still take."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# The limit's file, the usage's file, and the entry of memory.stat that counts pages the kernel can drop.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}


def free_host_memory() -> int:
    return max(0, min([psutil.virtual_memory().available, *cgroup_room(), *_address_room()]))


def cgroup_room(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """What is left under each limit on this process's control group and its parents, in either version."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in _CGROUP_FILES:
                group = Path(name.lstrip("/"))
                for folder in (root / controller / level for level in (group, *group.parents)):
                    # A group with no limit has no file, or the word "max" in it.
                    with suppress(OSError, ValueError):
                        yield _room(folder, *_CGROUP_FILES[controller])


def _room(folder: Path, limit: str, usage: str, reclaimable: tuple[str, ...]) -> int:
    statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    cached = sum(int(statistics.get(name, 0)) for name in reclaimable)
    return int((folder / limit).read_text()) - int((folder / usage).read_text()) + cached


def _address_room() -> list[int]:
    """`ulimit -v`, which job schedulers set."""
    if sys.platform == "linux":
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            return [limit - process.memory_info().vms]
    return []

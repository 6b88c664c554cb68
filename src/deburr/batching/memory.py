"""How much more memory this process may take. Linux kills instead of raising, so we have to ask first."""

import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from deburr.errors import InputError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
# Hierarchy under the cgroup root, limit file, usage file, and the statistic for pages the kernel can reclaim.
_CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from text such as "6GB" or "512 MiB"."""
    match = _SIZE.fullmatch(str(size))
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if count := int(float(number) * (1024 if binary else 1000) ** power):
            return count
    raise InputError(f'{size!r} is not a positive amount of memory, such as "6GB" or "512MiB"')


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def free_host_bytes() -> int:
    return min([int(psutil.virtual_memory().available), *cgroup_room(), *_address_room()])


def _address_room() -> list[int]:
    """Under `ulimit -v`, some libraries crash where torch would raise."""
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if psutil.LINUX else -1
    return [limit - process.memory_info().vms] if limit > 0 else []


def cgroup_room(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """The room left under each limit on this process's control group and its ancestors."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        hierarchy, limit_file, usage_file, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(group.lstrip("/"))
        for folder in (root / hierarchy / path for path in (own, *own.parents)):
            if not (folder / limit_file).exists():
                continue
            limit = (folder / limit_file).read_text().strip()
            if limit != "max":
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int(limit) - int((folder / usage_file).read_text()) + int(statistics.get(reclaimable, 0))

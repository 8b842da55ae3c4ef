"""How much of this machine the process may use, which in a container is less than it sees."""

import ctypes
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
_MOST_DEFAULT_THREADS = 16  # Decode is bound by memory, which a few cores saturate.


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _own_cgroups(root: Path) -> list[Path]:
    """The folders of the process's cgroup and its ancestors, since a limit on any of them applies to it."""
    own = next((line[4:] for line in _words(Path("/proc/self/cgroup")) if line.startswith("0::/")), "")
    return [root / part for part in (Path(own), *Path(own).parents)]


def default_threads(cgroup: Path = CGROUP) -> int:
    """The default thread count: one per physical core, within the affinity mask and the CPU quota, and at most 16.

    The pool's threads spin while they wait, so they must not share a core.
    """
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    limits = [_MOST_DEFAULT_THREADS, len({tuple(_words(Path(topology.format(cpu)))) or cpu for cpu in cpus})]
    quotas = [_words(folder / "cpu.max") for folder in _own_cgroups(cgroup)]
    quotas.append(_words(cgroup / "cpu/cpu.cfs_quota_us") + _words(cgroup / "cpu/cpu.cfs_period_us"))
    limits += [int(quota[0]) // int(quota[1]) for quota in quotas if len(quota) == 2 and quota[0].isdigit()]
    return max(1, min(limits))


def available_memory_bytes(cgroup: Path = CGROUP) -> int:
    meminfo = _words(Path("/proc/meminfo"))
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if "MemAvailable:" in meminfo:
        limits.append(1024 * int(meminfo[meminfo.index("MemAvailable:") + 1]))
    for folder in _own_cgroups(cgroup):
        limit, usage = _words(folder / "memory.max"), _words(folder / "memory.stat")
        if limit and limit[0].isdigit() and "anon" in usage:
            limits.append(int(limit[0]) - int(usage[usage.index("anon") + 1]))
    return min(limits)


def release_freed_memory() -> None:
    """Returns freed heap memory to the system.

    glibc keeps freed tensors that lie between live ones, and loading leaves 40% of a model's size that way.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

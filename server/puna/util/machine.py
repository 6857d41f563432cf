"""The cores, memory and network that this process really has, and what its children use."""

import ctypes
import math
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path

import psutil

ROOT = Path("/")
Network = IPv4Network | IPv6Network

_MIN_MACOS_RESERVE = 2 * 2**30
# Arm's little cores have under half the capacity of the largest, and its middle cores more.
_MIN_CAPACITY_SHARE = 0.6


def usable_cores(root: Path = ROOT) -> int:
    """Physical performance cores in the affinity mask, within the cgroup's CPU quota."""
    cores = _physical_cores(root)
    for folder in _cgroups(root, "cpu"):
        limit = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if len(limit) == 2 and all(part.isdecimal() and int(part) for part in limit):
            # Round down, because the threads all stall when one of them is throttled.
            cores = min(cores, math.floor(int(limit[0]) / int(limit[1])))
    return max(1, cores)


def memory_budget() -> int | None:
    """The RAM that models may have on macOS, or None on a system whose free memory means more.

    macOS fills its RAM, and compresses or swaps what other programs hold as soon as there is need.
    So what it calls available is far below what Metal can have.
    """
    if not psutil.MACOS:
        return None
    total: int = psutil.virtual_memory().total
    return total - max(total // 8, _MIN_MACOS_RESERVE)


def free_memory(root: Path = ROOT) -> int:
    """Bytes available without swapping or hitting a cgroup's limit. File cache counts as free."""
    free = psutil.virtual_memory().available
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limit.isdecimal() and used.isdecimal():
            stat = dict(line.split()[:2] for line in _read(folder / "memory.stat").splitlines())
            file_cache = sum(
                int(stat.get(f"total_{key}", stat.get(key, 0)))
                for key in ("active_file", "inactive_file")
            )
            free = min(free, int(limit) - int(used) + file_cache)
    return max(0, free)


def free_swap(root: Path = ROOT) -> int:
    """Returns 0 under a cgroup's memory limit, because such a limit usually covers swap too."""
    total: int = psutil.virtual_memory().total
    if psutil.MACOS:  # It adds swap files as it needs them.
        return total
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdecimal() and int(limit) < total:
            return 0
    return psutil.swap_memory().free


def private_memory(pid: int | None) -> int:
    """What a process's exit would add to `free_memory`."""
    with suppress(psutil.Error):
        if pid:
            memory = psutil.Process(pid).memory_info()
            return memory.rss - int(getattr(memory, "shared", 0))
    return 0


def progress_of(pid: int | None) -> object:
    """Returns a value that keeps changing while a process reads or fills memory."""
    with suppress(psutil.Error):
        if pid:
            process = psutil.Process(pid)
            resident = process.memory_info().rss
            with suppress(psutil.Error, AttributeError):  # Not every system counts I/O.
                return resident, process.io_counters()
            return resident
    return None


@cache
def container_networks(root: Path = ROOT) -> tuple[Network, ...]:
    """The networks of the container that this process runs in, or none outside of one.

    A container that sees a network card has its host's network, where the neighbours are strangers.
    Only its own addresses count then.
    """
    has_mark = any((root / mark).exists() for mark in (".dockerenv", "run/.containerenv"))
    if not (has_mark or "KUBERNETES_SERVICE_HOST" in os.environ):
        return ()
    interfaces = {name: own for name, own in psutil.net_if_addrs().items() if name != "lo"}
    has_card = any((root / "sys/class/net" / name / "device").exists() for name in interfaces)
    return tuple(
        _network(each.address, None if has_card else each.netmask)
        for addresses in interfaces.values()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6)
    )


def _network(address: str, netmask: str | None) -> Network:
    host = ip_address(address.partition("%")[0])
    length = int(ip_address(netmask)).bit_count() if netmask else host.max_prefixlen
    return ip_network(f"{host}/{length}", strict=False)


def _physical_cores(root: Path) -> int:
    """Threads advance in step, so an efficiency core or a second hardware thread only delays."""
    if psutil.MACOS and (cores := _sysctl("hw.perflevel0.physicalcpu")):
        return cores
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    cpus = folders.keys() - _cpu_list(_read(root / "sys/devices/cpu_atom/cpus")) or folders.keys()
    capacities = {cpu: int(_read(folders[cpu] / "cpu_capacity") or 0) for cpu in cpus}
    least = _MIN_CAPACITY_SHARE * max(capacities.values())
    return len({
        _read(folders[cpu] / "topology/thread_siblings_list") or str(cpu)
        for cpu in cpus
        if capacities[cpu] >= least
    })  # fmt: skip


def _cpu_list(text: str) -> set[int]:
    """Parse a list such as `0-3,8`."""
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _sysctl(name: str) -> int:
    """Return 0 if macOS has no such value."""
    value = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    arguments = ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    ctypes.CDLL(None).sysctlbyname(name.encode(), *arguments)
    return value.value


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, of either version. Each may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

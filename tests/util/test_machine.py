import os
from types import SimpleNamespace

import psutil
import pytest

from puna.util.machine import free_memory, free_swap, memory_budget, usable_cores


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A described machine on which this process may use CPUs 0 to 7."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)

    def describe(cgroup, files):
        for name, text in {"proc/self/cgroup": cgroup, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return describe


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (
            "2:cpu,cpuacct:/docker/x",
            {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_quota(machine, cgroup, files, cores):
    root = machine(cgroup, {f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    assert usable_cores(root) == cores


def test_two_hardware_threads_of_a_core_count_once(machine):
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    assert (
        usable_cores(machine("", {name.format(n): f"{n % 4},{n % 4 + 4}" for n in range(8)})) == 4
    )


def test_free_memory_is_within_the_cgroups_limit_and_counts_the_file_cache(machine):
    files = {"max": "9000", "current": "8000", "stat": "anon 1\nactive_file 300\ninactive_file 200"}
    root = machine("0::/", {f"sys/fs/cgroup/memory.{name}": text for name, text in files.items()})
    assert free_memory(root) == 1500


@pytest.mark.parametrize(("limit", "swap"), [("max", 700), ("9000", 0)])
def test_swap_counts_only_where_no_cgroup_limits_memory(machine, monkeypatch, limit, swap):
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=700))
    assert free_swap(machine("0::/", {"sys/fs/cgroup/memory.max": limit})) == swap


CAPACITY = "sys/devices/system/cpu/cpu{}/cpu_capacity"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"sys/devices/cpu_atom/cpus": "3-6,7"}, 3),
        ({"sys/devices/cpu_atom/cpus": "0-15"}, 8),  # The mask has only efficiency cores.
        ({CAPACITY.format(n): str(c) for n, c in enumerate([380] * 4 + [870] * 3 + [1024])}, 4),
    ],
)
def test_efficiency_cores_get_no_threads(machine, files, cores):
    assert usable_cores(machine("", files)) == cores


@pytest.mark.parametrize(("total_gib", "budget_gib"), [(8, 6), (16, 14), (64, 56)])
def test_a_mac_counts_all_its_ram_but_the_systems_share(monkeypatch, total_gib, budget_gib):
    memory = SimpleNamespace(total=total_gib * 2**30, available=2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "MACOS", False)
    assert memory_budget() is None
    monkeypatch.setattr(psutil, "MACOS", True)
    assert (memory_budget(), free_swap()) == (budget_gib * 2**30, memory.total)

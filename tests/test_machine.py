import os

import pytest

from puna import fit
from puna.machine import free_memory, usable_cores
from puna.types import Demand

GIB = 2**30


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


@pytest.mark.parametrize(
    ("essential", "wanted", "spare_gib", "cells"),
    [
        (4097, 4097, 99, 8192),
        (20_000, 20_000, 99, 20_224),
        (4097, 4097, 6.25, 6144),
        (4097, 4097, 0, 4096),
        (100, 4097, 99, 8192),
        (100, 4097, 10, 4096),
    ],
)
def test_a_cache_doubles_as_far_as_memory_allows_and_idle_work_gets_only_plenty(
    essential, wanted, spare_gib, cells
):
    assert fit.grant_cells(Demand(4096, essential, wanted), 2**20, int(spare_gib * GIB)) == cells

"""The limits of a container, read from made-up control groups."""

import os

import pytest

from barstore import machine

VERSION_2 = {
    "own": "0::/pod/job",
    "pod/cpu.max": "250000 100000",
    "pod/job/cpu.max": "max 100000",
    "pod/memory.max": "max",
    "pod/memory.stat": "anon 1\nshmem 1",
    "pod/job/memory.max": "1000",
    "pod/job/memory.stat": "anon 300\nfile 600\nshmem 100",
}
VERSION_1 = {
    "own": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/",
    "cpu,cpuacct/cpu.cfs_quota_us": "300000",  # the container sees its own group as the root
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.stat": "total_cache 600\ntotal_rss 400",
}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def container(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return container


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limits_are_respected(container, files):
    container(files)
    assert (machine.cores(), machine.available_memory()) == (3, 600)


@pytest.mark.parametrize(
    "files", [{}, {"own": "3:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}]
)
def test_without_limits_the_machine_decides(container, files):
    container(files)
    assert machine.cores() == 64
    assert machine.available_memory() > 10**6

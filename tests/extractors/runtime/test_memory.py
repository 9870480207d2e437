import psutil
import pytest

from extractors.runtime import memory

MB = 2**20


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, content in {"cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        memory._limited_groups.cache_clear()

    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CONTROL_GROUPS", tmp_path)
    yield lay_out
    memory._limited_groups.cache_clear()


def test_a_limit_above_the_processs_own_group_counts(lay_out):
    job = {"max": 100 * MB, "current": 70 * MB, "stat": f"anon 1\ninactive_file {20 * MB}"}
    files = {f"job/memory.{name}": value for name, value in job.items()}
    lay_out("0::/job/step", files | {"job/step/memory.max": "max"})

    assert memory.host_memory() == (50 * MB, 100 * MB)


def test_a_container_under_the_older_interface(lay_out):
    files = {"memory/memory.limit_in_bytes": 100 * MB, "memory/memory.usage_in_bytes": 90 * MB}
    lay_out("4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc", files)

    assert memory.host_memory() == (10 * MB, 100 * MB)


def test_without_a_limit_it_is_the_machines(lay_out):
    lay_out("0::/", {"memory.max": "max"})
    assert memory.host_memory()[1] == psutil.virtual_memory().total

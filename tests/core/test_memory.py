"""The limit on memory."""

import pytest

from jaxdp.core.checks import check_memory, control_group_limits


def test_the_default_limit_is_the_machines(monkeypatch):
    monkeypatch.delenv("JAXDP_MAX_BYTES", raising=False)
    check_memory("a table", 10**9)
    with pytest.raises(ValueError, match=r"a table would need 1,000,000\.0 TB .* JAXDP_MAX_BYTES"):
        check_memory("a table", 10**18)


def test_the_environment_sets_the_limit(monkeypatch):
    monkeypatch.setenv("JAXDP_MAX_BYTES", "2e6")
    check_memory("a table", 2 * 10**6)
    with pytest.raises(ValueError, match=r"2\.5 MB of memory, more than the limit of 2\.0 MB"):
        check_memory("a table", 25 * 10**5)
    monkeypatch.setenv("JAXDP_MAX_BYTES", "inf")
    check_memory("a table", 10**30)
    monkeypatch.setenv("JAXDP_MAX_BYTES", "plenty")
    with pytest.raises(ValueError, match=r"JAXDP_MAX_BYTES must be .* 'plenty'"):
        check_memory("a table", 1)


@pytest.mark.parametrize(
    ("membership", "folder", "name"),
    [
        ("0::/job/step/task", "", "memory.max"),
        ("5:cpu,memory:/job/step/task", "memory", "memory.limit_in_bytes"),
    ],
)
def test_a_limit_on_any_group_above_the_process_counts(tmp_path, membership, folder, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:pids:/other\n{membership}\n")
    for group, limit in {
        "job": "4000",
        "job/step": "max",
        "job/step/task": "9000",
        "other": "1",
    }.items():
        (tmp_path / "sys/fs/cgroup" / folder / group).mkdir(parents=True)
        (tmp_path / "sys/fs/cgroup" / folder / group / name).write_text(f"{limit}\n")
    assert sorted(control_group_limits(tmp_path)) == [4000, 9000]
    assert not list(control_group_limits(tmp_path / "no_linux"))

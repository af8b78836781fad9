"""The limit on memory."""

import pytest

from jaxdp.core.checks import check_memory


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

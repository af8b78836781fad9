"""A sample of the audit of slow models."""

import pytest

from tests.linear import slow_models


@pytest.mark.parametrize(
    "gamma", [1 - 1e-7, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (1.0, None))]
)
@pytest.mark.usefixtures("on_cpu")
def test_one_model_of_each_kind_agrees_with_sparse_lu(gamma):
    for seed in range(len(slow_models.KINDS)):
        outcome, details = slow_models.audit(seed, 1600, gamma)
        assert outcome == "agrees", details

"""A model from another, with a discount for each state or action."""

from jaxdp.builders.arguments import check_model, choices
from jaxdp.core.checks import Input, as_array, check_shape, namespace, on_device
from jaxdp.core.discount import widened
from jaxdp.models.discounted import Discounted
from jaxdp.textbook.model import MDP


def with_discounts(mdp: MDP, discounts: Input) -> MDP:
    """The same model, in which gamma is multiplied by a factor on leaving each state.

    At gamma 1, a factor below 1 counts as a way to end. It never ends a sampled episode, and
    `stationary_distribution` ignores it. `average_reward`, `robust_mdp` and `save` refuse it.

    Args:
        mdp: the model, which is not copied.
        discounts: `[S]` or `[S, A]`, in [0, 1]. Those of terminal states and unavailable actions
            are ignored.

    >>> swap = jaxdp.dense_mdp([[[0.0, 1.0]], [[1.0, 0.0]]], [3.0, 0.0])
    >>> jaxdp.solve(jaxdp.with_discounts(swap, [0.5, 0.5]), 1.0).value.round(6).tolist()
    [4.0, 2.0]
    """
    checks, shape = check_model(mdp), (mdp.num_states, mdp.num_actions)
    mdp.next_state_rule.require_mean("with_discounts")
    given = as_array("discounts", discounts)
    check_shape("discounts", given, {"[S]": shape[:1], "[S, A]": shape})
    terminal, available = choices(mdp)
    is_used = ~terminal[:, None] & (available.T if given.ndim == 2 else True)
    table = widened(given, mdp.dtype).reshape(shape[0], -1)
    factors = namespace(table, is_used).where(is_used, table, 1)
    checks.require(
        (factors >= 0) & (factors <= 1),
        lambda s, a: (
            f"discounts must be in [0, 1], found {table[s, a]} at state {s}"
            + (f", action {a}" if given.ndim == 2 else "")
        ),
    )
    tables = (x.T.astype(mdp.dtype) for x in (factors, 1 - factors))
    return Discounted(mdp, *on_device((*tables, checks.valid)))

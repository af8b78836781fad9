"""The periods of a finite horizon: each has a model, and perhaps a policy to follow."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders.arguments import check_model
from jaxdp.core.checks import Checks, Input, as_array, check_count, check_shape, is_traced
from jaxdp.core.pytrees import STATIC, model
from jaxdp.models import capabilities
from jaxdp.solvers.arguments import check_choices, check_policy
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import NextStateRule
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.overruns import find_overrun
from jaxdp.unstable.tracing import Traced, trace

Models = MDP | Callable[[Array], MDP]
"""One model for all periods, or a function from the period to its model."""


@model
class Periods:
    """A function's models are built one at a time, inside the loop over the periods."""

    models: MDP | Traced
    policies: Array | None
    """`[H, S]` or `[H, S, A]`, where H is 1 if all periods share the policy."""
    horizon: int = dataclasses.field(metadata=STATIC)
    num_states: int = dataclasses.field(metadata=STATIC)
    num_actions: int = dataclasses.field(metadata=STATIC)
    dtype: np.dtype = dataclasses.field(metadata=STATIC)
    next_state_rule: NextStateRule = dataclasses.field(metadata=STATIC)
    has_dead_ends: bool = dataclasses.field(metadata=STATIC)
    is_checked: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether the policies have been checked. If not, each is when its period comes."""

    @classmethod
    def of(cls, models: Models, horizon: int, name: str = "horizon") -> "Periods":
        """Check a caller's model, or trace their function."""
        horizon = check_count(name, horizon, least=0)
        sizes: list[Any] = []

        def check_and_measure(mdp: Any) -> MDP:
            check_model(mdp)
            sizes.extend((mdp.num_states, mdp.num_actions, mdp.dtype, mdp.next_state_rule))
            sizes.append(capabilities.has_dead_ends(mdp))
            return mdp

        if isinstance(models, list):
            raise ValueError(
                "mdp is a list; for a model that changes with time, pass a "
                "function that builds period t's model from arrays indexed by t"
            )
        if not callable(models):
            return cls(check_and_measure(models), None, horizon, *sizes)
        traced = trace(lambda t: check_and_measure(models(t)), jax.ShapeDtypeStruct((), np.int32))
        if overrun := find_overrun(traced, horizon):
            raise ValueError(
                f"{overrun}, with {name} = {horizon}. Give that table an entry for each period. "
                "To repeat its last entry, write table.at[t].get(mode='clip')"
            )
        return cls(traced, None, horizon, *sizes)

    def following(self, checks: Checks, policy: Input, *, may_be_longer: bool = False) -> "Periods":
        """The same periods under a caller's policy."""
        fixed = self.models if isinstance(self.models, MDP) else None
        if isinstance(policy, Mapping):
            if fixed is None:
                raise ValueError("with a model for each period, policy must be an array")
            policy = check_policy(checks, "policy", policy, fixed).T
        policy = as_array("policy", policy)
        size = self.num_states, self.num_actions
        # If H = S = A, actions `[H, S]` and probabilities `[S, A]` have the same shape. Integers
        # are then read as actions.
        count = max(self.horizon, *policy.shape[:1], 0) if may_be_longer else self.horizon
        is_timed = policy.shape == (count, size[0]) and jnp.issubdtype(policy.dtype, jnp.integer)
        if is_timed and may_be_longer and policy.shape == size and _may_be_chances(policy):
            raise ValueError(
                f"policy of shape {size} could hold probabilities [S, A] or each period's actions "
                "[H, S]; pass probabilities as floats, or actions as jax.nn.one_hot(policy, A)"
            )
        shapes = {"[S]": size[:1], "[S, A]": size}
        timed = {"[H, S]": (count, size[0]), "[H, S, A]": (count, *size)}
        check_shape("policy", policy, shapes | timed)  # type: ignore[arg-type]
        is_shared = policy.shape in shapes.values() and not is_timed
        if is_shared and fixed is not None:
            policy = check_policy(checks, "policy", policy, fixed).T
        policies = policy[None] if is_shared else policy
        return dataclasses.replace(
            self, policies=policies, is_checked=is_shared and fixed is not None
        )

    def for_solvers(self) -> "Periods":
        """See `capabilities.for_solvers`."""
        if not isinstance(self.models, MDP):
            return self
        return dataclasses.replace(self, models=capabilities.for_solvers(self.models))

    @property
    def times(self) -> Array:
        """`[H]`, the periods in order."""
        return jnp.arange(self.horizon, dtype=jnp.int32)

    def model(self, t: Input) -> MDP:
        """Period t's model."""
        return self.models if isinstance(self.models, MDP) else self.models(jnp.int32(t))

    def at(self, t: Array) -> tuple[MDP, Any, Array]:
        """Period t's model, its policy as `[S]` or `[A, S]`, and whether both are valid."""
        mdp, checks, policy = self.model(t), Checks(), self._policy(t)
        if policy is not None:
            policy = policy.T if self.is_checked else check_policy(checks, "policy", policy, mdp)
        return mdp, policy, jnp.asarray(mdp.valid & checks.valid)

    def _policy(self, t: Input) -> Any:
        if self.policies is None:
            return None
        if not len(self.policies):  # A loop over no periods is still traced.
            return jnp.zeros(self.policies.shape[1:], self.policies.dtype)
        return self.policies[0 if len(self.policies) == 1 else t]

    def policy_as_given(self, all_periods: bool) -> Any:
        """A copy of the policy that is followed, or only of the first period's."""
        policies: Any = self.policies
        is_shared = self.is_checked or len(policies) != self.horizon
        dtype = self.dtype if policies.ndim == 3 else np.int32
        # This copies it. On a CPU, JAX may adopt a NumPy array, which the caller could then change.
        return (self._policy(0) if is_shared or not all_periods else policies).astype(dtype)

    def explain(self, models: Models, valid: Array | None = None) -> None:
        """Raise the fault of the first period that is not `valid`, if that is concrete."""
        valid = _find_valid(self) if valid is None else valid
        if not is_traced(valid) and np.all(valid):
            return
        if isinstance(models, MDP) and self.policies is not None and not is_traced(self):
            check_choices(
                Checks(),
                "policy",
                as_array("policy", self.policies),
                models,
                self.policies.ndim == 3,
            )
        if is_traced(valid):
            return
        t = int(np.argmin(valid))
        if callable(models):
            try:
                mdp = models(jnp.int32(t))
                if self.policies is not None and mdp.valid:
                    check_policy(Checks(), "policy", self._policy(t), mdp)
            except ValueError as error:
                raise ValueError(f"in period {t}, {error}") from None
        which = f"the model of period {t}" if callable(models) else "mdp"
        raise ValueError(f"{which} was built from invalid traced input; build it outside jit")


@compiled
def _find_valid(periods: Periods) -> Array:
    return lax.map(lambda t: periods.at(t)[2], periods.times)


def _may_be_chances(policy: Input) -> bool:
    return not is_traced(policy) and bool((policy >= 0).all() and (policy.sum(1) == 1).all())

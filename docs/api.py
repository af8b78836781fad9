"""Print the API reference from the docstrings: `python -m docs.api > docs/api.md`."""

import enum
import inspect
import re
from typing import Any

import jaxdp
from jaxdp import plot

GROUPS = {
    "Models": "dense_mdp sparse_mdp from_transitions from_pairs from_scipy from_gymnasium "
    "function_mdp staged_mdp operator_mdp explore explore_gymnax explore_gymnasium Exploration "
    "GymnasiumExploration load save shard to_dense to_sparse MDP model",
    "Models from models": "with_rewards with_discounts robust_mdp interval_mdp "
    "risk_sensitive_mdp worst_case",
    "Solvers": "solve value_iteration policy_iteration modified_policy_iteration evaluate_policy "
    "backward_induction average_reward stationary_distribution solve_constrained "
    "choose_method Options",
    "Results": "Solution ConstrainedSolution History Status ConvergenceWarning",
    "Around a solution": "q_values optimal_actions log_policy occupancy regret "
    "successor_representation sample_step sample_trajectory compare solver_report",
    "Sweeps": "sweep sweep_table sweep_dataset",
}


def _entry(name: str, thing: Any) -> str:
    lines = [f"### {name}", ""]
    if inspect.isfunction(thing):
        signature = inspect.signature(thing)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        call = str(signature.replace(parameters=bare, return_annotation=signature.empty))
        lines += ["`" + name + re.sub(r"<function (\w+) at \w+>", r"\1", call) + "`", ""]
    text = inspect.cleandoc(thing.__doc__).split(">>>")[0].strip()
    text = re.sub(r"(?m)^Returns:\n((?: {4}.*\n?)+)", lambda m: " ".join(m[0].split()), text)
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"(?m)^ {4}([*\w]+): ", r"- `\1`: ", text)
    lines.append(re.sub(r"(?m)^(Args|Attributes):\n", "", text))
    if isinstance(thing, enum.EnumMeta):
        lines += [
            "",
            *(f"- `{status.name}` ({status.value}): {status.message}" for status in jaxdp.Status),
        ]
    return "\n".join(lines)


def page() -> str:
    """The whole reference."""
    parts = [
        "# API reference",
        "Generated from the docstrings. S is the number of states, and A of actions.",
    ]
    for title, names in GROUPS.items():
        parts += [f"## {title}", *(_entry(name, getattr(jaxdp, name)) for name in names.split())]
    for module in (jaxdp.envs, plot, jaxdp.reference):
        prefix = module.__name__.removeprefix("jaxdp.")
        parts += [f"## {module.__name__}", inspect.cleandoc(module.__doc__ or "")]
        for name, thing in vars(module).items():
            if (
                inspect.isfunction(thing)
                and thing.__module__.startswith(module.__name__)
                and name[0] != "_"
            ):
                parts.append(_entry(f"{prefix}.{name}", thing))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")

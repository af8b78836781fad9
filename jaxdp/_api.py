"""The public names. `jaxdp` loads them when the first is used."""

from jaxdp import envs, reference
from jaxdp.analysis import log_policy, optimal_actions, q_values, worst_case
from jaxdp.baseline import compare, regret
from jaxdp.builders.dense import dense_mdp
from jaxdp.builders.discounts import with_discounts
from jaxdp.builders.exploration.explore import Exploration, explore
from jaxdp.builders.exploration.gymnasium import GymnasiumExploration, explore_gymnasium
from jaxdp.builders.exploration.gymnax import explore_gymnax
from jaxdp.builders.function import function_mdp
from jaxdp.builders.gymnasium import from_gymnasium
from jaxdp.builders.matrices import from_pairs, from_scipy
from jaxdp.builders.operator import operator_mdp
from jaxdp.builders.rewards import with_rewards
from jaxdp.builders.robust import interval_mdp, risk_sensitive_mdp, robust_mdp
from jaxdp.builders.sparse import sparse_mdp, to_sparse
from jaxdp.builders.staged import staged_mdp
from jaxdp.builders.transitions import from_transitions
from jaxdp.core.pytrees import model
from jaxdp.core.solution import ConvergenceWarning, History, Solution, Status
from jaxdp.files.model_files import load, save
from jaxdp.models.dense import to_dense
from jaxdp.models.sharded import shard
from jaxdp.report import solver_report
from jaxdp.sampling import sample_step, sample_trajectory
from jaxdp.solvers.average_reward import average_reward, stationary_distribution
from jaxdp.solvers.backward_induction import backward_induction
from jaxdp.solvers.constrained import ConstrainedSolution, solve_constrained
from jaxdp.solvers.driver import Options
from jaxdp.solvers.evaluation import evaluate_policy
from jaxdp.solvers.optimal import (
    choose_method,
    modified_policy_iteration,
    policy_iteration,
    solve,
    value_iteration,
)
from jaxdp.solvers.visits import occupancy, successor_representation
from jaxdp.sweeps.sweep import sweep
from jaxdp.sweeps.table import sweep_dataset, sweep_table
from jaxdp.textbook.model import MDP

__all__ = [
    "MDP",
    "ConstrainedSolution",
    "ConvergenceWarning",
    "Exploration",
    "GymnasiumExploration",
    "History",
    "Options",
    "Solution",
    "Status",
    "average_reward",
    "backward_induction",
    "choose_method",
    "compare",
    "dense_mdp",
    "envs",
    "evaluate_policy",
    "explore",
    "explore_gymnasium",
    "explore_gymnax",
    "from_gymnasium",
    "from_pairs",
    "from_scipy",
    "from_transitions",
    "function_mdp",
    "interval_mdp",
    "load",
    "log_policy",
    "model",
    "modified_policy_iteration",
    "occupancy",
    "operator_mdp",
    "optimal_actions",
    "policy_iteration",
    "q_values",
    "reference",
    "regret",
    "risk_sensitive_mdp",
    "robust_mdp",
    "sample_step",
    "sample_trajectory",
    "save",
    "shard",
    "solve",
    "solve_constrained",
    "solver_report",
    "sparse_mdp",
    "staged_mdp",
    "stationary_distribution",
    "successor_representation",
    "sweep",
    "sweep_dataset",
    "sweep_table",
    "to_dense",
    "to_sparse",
    "value_iteration",
    "with_discounts",
    "with_rewards",
    "worst_case",
]

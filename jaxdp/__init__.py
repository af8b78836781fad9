"""Exact dynamic programming for finite Markov decision processes, as pure JAX functions."""

import importlib
from typing import Any

from jaxdp import envs, reference
from jaxdp.analysis import log_policy, occupancy, optimal_actions, q_values, regret
from jaxdp.core.solution import ConvergenceWarning, History, Solution, Status
from jaxdp.models.base import MDP
from jaxdp.models.dense import dense_mdp
from jaxdp.models.function import function_mdp
from jaxdp.models.gymnasium import from_gymnasium
from jaxdp.models.sparse import sparse_mdp
from jaxdp.models.transitions import from_scipy, from_transitions
from jaxdp.sampling import Step, sample_step, sample_trajectory
from jaxdp.solvers.automatic import choose_method, solve
from jaxdp.solvers.average_reward import average_reward
from jaxdp.solvers.backward_induction import backward_induction
from jaxdp.solvers.driver import Options
from jaxdp.solvers.evaluation import evaluate_policy
from jaxdp.solvers.modified_policy_iteration import modified_policy_iteration
from jaxdp.solvers.policy_iteration import policy_iteration
from jaxdp.solvers.value_iteration import value_iteration
from jaxdp.sweeps.sweep import sweep

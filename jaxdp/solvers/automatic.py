from jaxdp.solvers.policy_iteration import policy_iteration as solve

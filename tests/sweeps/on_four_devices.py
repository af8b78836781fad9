"""Run by test_devices.py, in a process with four virtual devices."""

import jax
import numpy as np

import jaxdp
from jaxdp import reference
from tests.examples import arrays, build


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_x64", True)

    def solved(gamma, slip):
        solution = jaxdp.value_iteration(jaxdp.envs.gridworld(slip=slip), gamma, max_gamma=0.99)
        return solution.value, solution.iterations

    axes = {"gamma": np.linspace(0.5, 0.99, 7), "slip": np.linspace(0, 0.5, 5)}
    spread = jaxdp.sweep(solved, axes, chunk_size=3)
    alone = jaxdp.sweep(solved, axes, chunk_size=3, devices=jax.devices()[:1])
    for a, b in zip(spread, alone, strict=True):
        np.testing.assert_array_equal(a, b)
    fewer_than_devices = jaxdp.sweep(lambda x: x + 1, {"x": [1, 2]})
    assert fewer_than_devices.tolist() == [2, 3]

    savings = jaxdp.envs.savings(7, 3)  # Four devices cannot share 21 states evenly.
    expected, actions = reference.policy_iteration(*jaxdp.to_dense(savings), 0.9)
    split = jaxdp.value_iteration(jaxdp.shard(savings), 0.9)
    np.testing.assert_allclose(split.value, expected, atol=1e-6, rtol=0)
    np.testing.assert_array_equal(split.policy, actions)

    for kind, solver in (("ragged", jaxdp.policy_iteration), ("function", jaxdp.value_iteration)):
        expected, _ = reference.policy_iteration(*arrays(kind), 0.9)
        np.testing.assert_allclose(
            solver(jaxdp.shard(build(kind)), 0.9).value, expected, atol=1e-6, rtol=0
        )

    whole = jaxdp.envs.garnet(1501, 2, 6)
    split = jaxdp.shard(whole)
    assert [part.data.shape for part in split.probabilities.addressable_shards] == [(6, 2, 376)] * 4
    solve = jax.jit(
        jax.value_and_grad(lambda gamma, mdp: jaxdp.solve(mdp, gamma, max_gamma=0.9).value[0])
    )
    compiled = solve.lower(0.9, split).compile()
    assert "[6,2,1504]" not in compiled.as_text(), "a device gathers all the transitions"
    transitions, rewards = jaxdp.to_dense(whole)
    value, policy = reference.policy_iteration(transitions, rewards, 0.9)
    moves = transitions[np.arange(1501), policy]
    slope = np.linalg.solve(np.eye(1501) - 0.9 * moves, moves @ value)
    np.testing.assert_allclose(compiled(0.9, split), (value[0], slope[0]), rtol=1e-6)


if __name__ == "__main__":
    main()

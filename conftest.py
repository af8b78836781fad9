"""Every test runs strict: float64 on, no silent broadcasting, and (see pyproject) no warnings."""

import collections
import gc
import importlib.metadata
import os

# The tests' models are tiny, so compiling is nearly all of their time. These flags make it quicker.
# They also change how sums round, so `XLA_FLAGS= pytest` runs the code that users get.
_FLAGS = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000"
)
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _FLAGS)
# Otherwise the first worker would take most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("MPLBACKEND", "Agg")

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402

import jaxdp  # noqa: E402

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(50_000, 20, 100)  # Tracing makes many objects, and little garbage.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`one_in(n)` leaves all but every n-th case of a test to the exhaustive run."""
    seen = collections.Counter()
    for item in items:
        if marker := item.get_closest_marker("one_in"):
            if seen[item.function] % marker.args[0]:
                item.add_marker(pytest.mark.exhaustive)
            seen[item.function] += 1


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jaxdp=jaxdp)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Each compiled kernel holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def on_cpu():
    """For what holds only there: sparse elimination, and the sizes of programs."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    events = []

    def note(event, _seconds, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield events
    jax.monitoring.unregister_event_duration_listener(note)

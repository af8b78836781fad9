"""Which kind of device a program is being written for. Everything that must know asks here."""

import jax


def platform() -> str:
    """The platform of `jax.default_device` if one is set, and otherwise of JAX's default backend.

    Only speed depends on it: a program that is written for one platform is right on any other.
    `jit` traces a function again when the default device changes.
    """
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None:
        return jax.default_backend()
    return device if isinstance(device, str) else device.platform


def is_cpu() -> bool:
    """Whether the program is for a CPU, and not for an accelerator such as a GPU."""
    return platform() == "cpu"

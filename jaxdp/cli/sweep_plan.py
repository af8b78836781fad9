"""A sweep config joined to its model."""

from typing import Any

import jax
import numpy as np

from jaxdp.cli.config import SweepConfig, plain_name
from jaxdp.cli.sources import Source
from jaxdp.files.labelled import Labelled

Results = dict[str, np.ndarray]
"""Arrays under the names that they have in the results file."""


class Plan:
    """The model and gamma at each setting. Making a plan checks the ends of every axis."""

    def __init__(self, config: SweepConfig, source: Source) -> None:
        self.config, self.source = config, source
        self.model_axes = [name for name in config.axes if name != "gamma"]
        self.max_gamma = float(config.gammas.max())
        origin = config.setting(0)
        self.first = self._build(origin)
        for name in self.model_axes:
            for end in {config.values[name].min(), config.values[name].max()} - {origin[name]}:
                self._build(origin | {name: float(end)})

    def _build(self, setting: dict[str, Any]) -> Labelled:
        swept = {name: setting[name] for name in self.model_axes}
        return self.source.build(self.config.parameters | swept)

    def model(self, setting: dict[str, Any]) -> Labelled:
        """The model at a setting, which may be traced."""
        return self._build(setting) if self.model_axes else self.first

    def gamma(self, setting: dict[str, Any]) -> Any:
        """The discount at a setting."""
        return setting.get("gamma", self.config.gamma)

    def identity(self) -> Any:
        """The program and the arrays that make the model, for a fingerprint."""
        traced = jax.make_jaxpr(lambda setting: self.model(setting).mdp)(self.config.setting(0))
        return str(traced), traced.consts, self.first.mdp

    def shown(self) -> dict[str, float]:
        """The setting to print: as the config says, and else the middle of each axis."""
        wanted = {plain_name(name): x for name, x in self.config.show.items()}
        return {
            name: wanted.get(plain_name(name), float(axis[len(axis) // 2]))
            for name, axis in self.config.values.items()
        }

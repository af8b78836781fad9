"""Classic problems. Every argument that is not a size or a map may be swept and differentiated."""

from jaxdp.envs.chains import forest, gambler, river_swim, slippery_walk
from jaxdp.envs.garnet import garnet
from jaxdp.envs.grids import cliff_walking, frozen_lake, gridworld, text_map
from jaxdp.envs.operations import access_control, car_rental, inventory, perishable_inventory
from jaxdp.envs.savings import savings

__all__ = [
    "access_control",
    "car_rental",
    "cliff_walking",
    "forest",
    "frozen_lake",
    "gambler",
    "garnet",
    "gridworld",
    "inventory",
    "perishable_inventory",
    "river_swim",
    "savings",
    "slippery_walk",
    "text_map",
]

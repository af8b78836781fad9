"""Classic problems. Every argument that is not a size or a map may be swept and differentiated."""

from jaxdp.envs.access_control import access_control
from jaxdp.envs.car_rental import car_rental
from jaxdp.envs.cliff_walking import cliff_walking
from jaxdp.envs.forest import forest
from jaxdp.envs.frozen_lake import frozen_lake
from jaxdp.envs.gambler import gambler
from jaxdp.envs.garnet import garnet
from jaxdp.envs.grid import gridworld
from jaxdp.envs.inventory import inventory
from jaxdp.envs.perishable_inventory import perishable_inventory
from jaxdp.envs.river_swim import river_swim
from jaxdp.envs.savings import savings
from jaxdp.envs.slippery_walk import slippery_walk
from jaxdp.envs.text_map import text_map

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

"""The average reward: a chain's closed classes, its gains and bias, the equation and its bounds."""

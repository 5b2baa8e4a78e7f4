"""Counter-based random numbers. One seed gives the same numbers on every device."""

from pellucid._core._random import categorical, get_state, new_state, normal, randint, seed, set_state, uniform

__all__ = ["categorical", "get_state", "new_state", "normal", "randint", "seed", "set_state", "uniform"]

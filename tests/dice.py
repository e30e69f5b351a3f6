"""Seeded choices, from which the sweep and the soak draw their calls."""

import numpy as np


class Dice:
    def __init__(self, *seeds):
        self.rng = np.random.default_rng(seeds)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share):
        return bool(self.rng.random() < share)

    def up_to(self, most):
        return int(self.rng.integers(1, most + 1))

"""Seeded random shapes and mixes of options."""

import dataclasses

from jax_fattn._check.drawn import drawn_case
from tests.problems import Case


def random_case(seed):
    return Case(**vars(drawn_case(seed)))


def within_reach_of_hopper(case):
    extras = dict.fromkeys(("cap", "bias", "mask"), None) | {"dropout": 0.0, "reproducible": False}
    return dataclasses.replace(case, sizes=tuple(min(n, 128) for n in case.sizes), **extras)

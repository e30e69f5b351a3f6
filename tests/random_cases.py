"""Seeded random shapes and mixes of options."""

from jax_fattn._check.drawn import drawn_case
from tests.problems import Case


def random_case(seed):
    return Case(**vars(drawn_case(seed)))

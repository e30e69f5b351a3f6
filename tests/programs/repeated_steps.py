"""Repeats training steps that must give equal bits, and prints how many did not.

Several of these share the GPU, since a race shows when warps are delayed. The argument is how many
seconds each step is repeated for.
"""

import dataclasses
import json
import sys
import time

import jax
import jax.numpy as jnp

from tests.support.problems import Case
from tests.support.routes import own_engine

_WIDE = Case(
    "a lone slot of bias",
    lengths=(200, 270),
    heads=(2, 1),
    sizes=(192, 128),
    causal=True,
    bias=(1, 2, 200, 270),
    dropout=0.2,
    reproducible=True,
)
CASES = [
    _WIDE,
    dataclasses.replace(_WIDE, name="the same on every multiprocessor", batch=(128,)),
    Case("queries in registers", (256,), (128, 128), (8, 8), reproducible=True),
]


def count_differences(case, seconds):
    inputs = jax.device_put(case.inputs())
    train = jax.jit(lambda *x: case.train(*x, own_engine()))

    @jax.jit
    def differs(first, again):
        return ~jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, first, again))).all()

    first, found = train(*inputs), []
    differs(first, first).block_until_ready()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        found += jax.device_get([differs(first, train(*inputs)) for _ in range(50)])
    return {"steps": len(found), "differing": int(sum(found))}


if __name__ == "__main__":
    print(json.dumps({case.name: count_differences(case, float(sys.argv[1])) for case in CASES}))

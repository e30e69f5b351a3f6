"""Prints what a packed backward takes, for a group of the size that is its argument."""

import functools
import json
import sys

import jax
import jax.numpy as jnp

import jax_fattn
from benchmarks.harness.measure import peak_bytes
from jax_fattn import _native
from tests.support.helpers import count_ops


def main(group):
    query, key = (jnp.ones((4, 8192, heads, 128), jnp.bfloat16) for heads in (8 * group, 8))
    ids = jnp.zeros((4, 8192), int)
    out, pullback = jax.vjp(
        functools.partial(jax_fattn.attention, segment_ids=ids), query, key, key
    )
    compiled = jax.jit(lambda f, dout: f(dout)).lower(pullback, out).compile()
    peak = peak_bytes(compiled, lambda: compiled(pullback, out))
    found = {
        "launches": _native.count_launches().get("hopper_backward", 0),
        "workspace in queries": (peak - query.nbytes - 2 * key.nbytes) / query.nbytes,
    }
    print(json.dumps(found | count_ops(compiled, "conditional")))


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""Trains large heads whose last slice is short, on rows that end inside a tile, for a sanitizer."""

import functools

import jax
import numpy as np

import jax_fattn
from jax_fattn import _native
from tests.support.helpers import normal, with_gradients
from tests.support.routes import own_engine


def main():
    attend = functools.partial(jax_fattn.attention, implementation=own_engine())
    query, key, value = normal((1, 149, 3, 328), (1, 149, 1, 328), (1, 149, 1, 264))
    masked = functools.partial(attend, mask=np.eye(149) == 0, reproducible=True)
    results = jax.jit(with_gradients(masked))(query, key, value)
    shared = functools.partial(attend, value=None, value_head_size=512, query_seq_lengths=[70])
    results += jax.jit(with_gradients(shared))(*normal((1, 149, 2, 568), (1, 149, 1, 568)))
    assert all(np.isfinite(np.float32(x)).all() for x in results)
    print(f"{jax_fattn.plan_cache_info().hits} plans, own calls {_native.count_launches()}")


if __name__ == "__main__":
    main()

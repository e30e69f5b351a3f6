"""Attends arrays that begin or end where mapped memory does. Needs XLA's platform allocator."""

import functools

import jax
import numpy as np

import jax_fattn
from jax_fattn import _native
from tests.helpers import assert_close, normal, with_gradients

PAGE = 2**21  # The driver maps this much at a time, and packs small arrays into it.


def beside_holes(x):
    """Copies of `x`, some at each end of a page whose neighbours have been freed."""
    copies = [jax.device_put(x).block_until_ready() for _ in range(16 * PAGE // x.nbytes)]
    edges = {0: [], PAGE - x.nbytes: []}
    for copy in copies:
        page, offset = divmod(copy.unsafe_buffer_pointer(), PAGE)
        if page % 2 == 0 and offset in edges:
            edges[offset].append(copy)
    assert all(edges.values())
    return [copy for edge in edges.values() for copy in edge]


def main():
    options = {"implementation": "hopper", "key_value_seq_lengths": np.int32([0, 19])}
    attend = with_gradients(functools.partial(jax_fattn.attention, **options))
    train = jax.jit(lambda x: attend(x, x, x))
    for heads in (4, 256):
        (x,) = normal((2, 32, heads, 64))
        expected = jax.device_get(train(x))
        for copy in beside_holes(x):
            assert_close(train(copy), expected)
    print(f"{jax_fattn.plan_cache_info().misses} plans, own calls {_native.hopper_calls()}")


if __name__ == "__main__":
    main()

"""Attends arrays that begin or end where mapped memory does. Needs XLA's platform allocator."""

import functools
import itertools

import jax
import numpy as np

import jax_fattn
from jax_fattn import _native
from tests.support.helpers import assert_close, normal, with_gradients
from tests.support.routes import own_engine, tuned

PAGE = 2**21  # The driver maps this much at a time, and packs small arrays into it.


def beside_holes(x):
    """The first and the last copy of `x` in some pages whose neighbours have been freed."""
    copies = [jax.device_put(x).block_until_ready() for _ in range(16 * PAGE // x.nbytes)]
    copies.sort(key=lambda copy: copy.unsafe_buffer_pointer())
    by_page = itertools.groupby(copies, lambda copy: copy.unsafe_buffer_pointer() // PAGE)
    pages = [list(page) for _, page in by_page][::2]
    return [page[end] for page in pages for end in (0, -1)]


def main():
    options = {"implementation": own_engine(), "key_value_seq_lengths": np.int32([0, 19])}
    attend = with_gradients(functools.partial(jax_fattn.attention, **options))
    train = jax.jit(lambda x: attend(x, x, x))
    for tokens, heads, without in ((32, 4, ()), (32, 4, ("short",)), (256, 1, ()), (256, 32, ())):
        (x,) = normal((2, tokens, heads, 64))
        with tuned(without=without):
            expected = jax.device_get(train(x))
            for copy in beside_holes(x):
                assert_close(train(copy), expected)
    print(f"{jax_fattn.plan_cache_info().hits} plans, own calls {_native.count_launches()}")


if __name__ == "__main__":
    main()

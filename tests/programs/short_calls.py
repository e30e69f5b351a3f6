"""Short rows and few queries with hostile indices, for compute-sanitizer."""

import faulthandler
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_fattn
from jax_fattn import _native
from tests.support.helpers import normal, with_gradients
from tests.support.routes import own_engine

_DRAW = np.random.default_rng(0)


def step(rows, queries, keys, heads, size, dtype=jnp.bfloat16, is_trained=True, **options):
    """Each call has a bias, a mask and lengths."""
    shapes = (rows, queries, heads[0], size), *[(rows, keys, heads[1], size)] * 2
    arrays = normal(*shapes, (1, heads[0], queries, keys), dtype=dtype)
    mask = _DRAW.random((rows, 1, queries, keys)) < 0.5

    @jax.jit
    def run(arrays, lengths):
        both = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths[::-1]}
        attend = functools.partial(
            jax_fattn.attention, mask=mask, implementation=own_engine(), **both, **options
        )
        return (with_gradients(attend) if is_trained else attend)(*arrays)

    jax.block_until_ready(run(arrays, np.resize(np.int32([9999, -4, keys - 1]), rows)))


def main():
    step(11, 3, 3, (1, 1), 24)
    step(3, 20, 27, (4, 2), 64, jnp.float16)
    step(9, 49, 49, (2, 2), 32)
    step(3, 70, 201, (1, 1), 128)
    step(3, 3, 1101, (4, 2), 100, is_trained=False, local_window_size=(900, 900))
    step(3, 2, 1101, (4, 2), 32, jnp.float32)
    step(101, 1, 150, (4, 2), 32, is_trained=False)
    print(f"{jax_fattn.plan_cache_info().hits} plans, own calls {_native.count_launches()}")


if __name__ == "__main__":
    faulthandler.dump_traceback_later(400, exit=True)  # A hang must not keep the GPU busy.
    main()

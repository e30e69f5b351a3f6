"""Trains over hostile lists, in rows that end inside a block, for a sanitizer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_fattn
from jax_fattn import _native
from jax_fattn._check.key_lists import KeyLists
from tests.support.helpers import normal


def train(options, query, key, indices):
    def attend(query, key):
        value = None if "value_head_size" in options else key[..., :40]
        return jax_fattn.attention(
            query, key, value, key_indices=indices, return_key_weights=True, **options
        )

    out, pullback, weights = jax.vjp(attend, query, key, has_aux=True)
    return out, weights, *pullback(out)


def main():
    latent, blocks = {"value_head_size": 512}, {"key_block_size": 50}
    for options, tokens, heads, size, lists, dtype in (
        (latent, 5, 70, 576, KeyLists(270), jnp.bfloat16),
        (latent | {"reproducible": True}, 140, 3, 512, KeyLists(9), jnp.bfloat16),
        (blocks, 149, 7, 72, KeyLists(3, 50), jnp.bfloat16),
        (blocks | {"reproducible": True}, 149, 7, 72, KeyLists(3, 50), jnp.float16),
    ):
        indices = lists.draw(np.random.default_rng(0), (1, tokens), 1, 149)
        step = jax.jit(functools.partial(train, options | {"implementation": "hopper"}))
        results = step(*normal((1, tokens, heads, size), (1, 149, 1, size), dtype=dtype), indices)
        assert all(np.isfinite(np.float32(x)).all() for x in results)
    print(f"{jax_fattn.plan_cache_info().hits} plans, own calls {_native.count_launches()}")


if __name__ == "__main__":
    main()

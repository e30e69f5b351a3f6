"""Runs each pass of tangents on rows that end inside a tile, for a sanitizer to watch."""

import jax
import numpy as np

import jax_fattn
from jax_fattn import _native
from tests.support.helpers import normal
from tests.support.routes import own_engine


def main():
    for tokens, size, has_bias in ((150, 40, True), (530, 128, False)):
        x, bias = normal((1, tokens, 2, size), (1, 1, tokens, tokens))

        def loss(x, bias, has_bias=has_bias):
            options = {"bias": bias, "mask": bias > -1} if has_bias else {"is_causal": True}
            return (jax_fattn.attention(x, x, x, implementation=own_engine(), **options) ** 2).sum()

        _, product = jax.jit(lambda *x: jax.jvp(jax.grad(loss), x, x))(x, bias)
        assert np.isfinite(np.float32(product)).all()
    print(f"{jax_fattn.plan_cache_info().hits} plans, own calls {_native.count_launches()}")


if __name__ == "__main__":
    main()

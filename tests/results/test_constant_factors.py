"""On a CPU, a sum of the output is right when a factor of a product is constant.

XLA's fusion of the two read memory that nothing had written, which often holds zeros. So the checks
run in a process whose `malloc` fills its blocks.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jax_fattn
from tests.support.helpers import normal, run_python

QUERY, KEY, VALUE = normal(*[(2, 40, 4, 8)] * 3, dtype=np.float32)


def check(implementation, transform, has_constant_value):
    def summed(attention, h, query, key, value):
        value = jnp.ones_like(value) if has_constant_value else value
        return attention(query * h[0] + h[1] * query**2, key, value, is_causal=True).sum((0, 1, 2))

    def run(attention, *arrays):
        h = jnp.array([[0.7, 0.2], [0.3, 0.1]])
        return transform(lambda h: summed(attention, h, *arrays))(
            h if transform is jax.vmap else h[0]
        )

    def ours(*arrays, **options):
        return jax_fattn.attention(*arrays, **options, implementation=implementation)

    actual = jax.jit(run, static_argnums=0)(ours, QUERY, KEY, VALUE)
    expected = run(jax.nn.dot_product_attention, QUERY, KEY, VALUE)  # Without `jit`, nothing fuses.
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


def test_a_sum_after_a_constant_value_or_a_zero_tangent():
    run_python("-m", __spec__.name, MALLOC_PERTURB_="1", JAX_PLATFORMS="cpu")


if __name__ == "__main__":
    for case in itertools.product((None, "xla"), (jax.jacfwd, jax.vmap), (False, True)):
        check(*case)

"""Causal attention with grouped heads, and its gradient: fused on a GPU, and XLA elsewhere."""

import jax
import jax.numpy as jnp

import jax_fattn

query = jax.random.normal(jax.random.key(0), (2, 1024, 8, 64), jnp.bfloat16)
key, value = jax.random.normal(jax.random.key(1), (2, 2, 1024, 2, 64), jnp.bfloat16)


def loss(query: jax.Array) -> jax.Array:
    out = jax_fattn.attention(query, key, value, is_causal=True)
    return jnp.square(out).sum(dtype=jnp.float32)


print(jax_fattn.explain(query, key, value, is_causal=True))
total, gradient = jax.jit(jax.value_and_grad(loss))(query)
print(f"loss {total:.0f}, gradient {gradient.dtype}{list(gradient.shape)}")

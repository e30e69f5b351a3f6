"""AlphaFold's triangle attention, and its time and memory beside plain attention's.

Each row of the pair representation attends along itself. All rows share one bias, which is
projected from the same pairs, and each has a mask of its own keys.
"""

import argparse
import functools
import timeit
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

import jax_fattn


def fused(query: Array, key: Array, value: Array, bias: Array, is_kept: Array) -> Array:
    return jax_fattn.attention(query, key, value, bias, is_kept)


def plain(query: Array, key: Array, value: Array, bias: Array, is_kept: Array) -> Array:
    logits = jnp.einsum("qhd,khd->hqk", query, key, preferred_element_type=jnp.float32)
    logits = jnp.where(is_kept, logits * query.shape[-1] ** -0.5 + bias, -1e9)
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(logits).astype(value.dtype), value)


class TriangleAttention(nn.Module):
    """Around the starting node. For the ending node, transpose the pairs before and after."""

    attend: Callable[..., Array] = fused
    heads: int = 4
    head_size: int = 32
    dtype: Any = jnp.bfloat16

    @nn.compact
    def __call__(self, pairs: Array, mask: Array) -> Array:
        """Of pairs [residues, residues, channels], and which of them exist."""
        x = nn.LayerNorm(dtype=self.dtype)(pairs)
        project = functools.partial(nn.DenseGeneral, dtype=self.dtype, use_bias=False)
        query, key, value, gate = (project((self.heads, self.head_size))(x) for _ in range(4))
        bias = project(self.heads)(x).transpose(2, 0, 1)
        by_row = jax.vmap(self.attend, in_axes=(0, 0, 0, None, 0))
        out = by_row(query, key, value, bias, mask[:, None, None])
        return project(pairs.shape[-1], axis=(-2, -1))(out * nn.sigmoid(gate))


def random_pairs(residues: int, channels: int = 128) -> tuple[Array, Array]:
    """Of a chain that is padded by a tenth."""
    pairs = jax.random.normal(jax.random.key(0), (residues, residues, channels), jnp.bfloat16)
    exists = jnp.arange(residues) < 0.9 * residues
    return pairs, exists[:, None] & exists[None]


def training_step(model: TriangleAttention) -> Any:
    def loss(variables: Any, pairs: Array, mask: Array) -> Array:
        out: Any = model.apply(variables, pairs, mask)
        return jnp.where(mask[..., None], out.astype(jnp.float32) ** 2, 0).mean()

    return jax.jit(jax.value_and_grad(loss, (0, 1)))


def measure(model: TriangleAttention, residues: int) -> str:
    pairs, mask = random_pairs(residues)
    arguments = jax.jit(model.init)(jax.random.key(1), pairs, mask), pairs, mask
    step = training_step(model).lower(*arguments).compile()
    loss = jax.block_until_ready(step(*arguments))[0]
    seconds = timeit.repeat(lambda: jax.block_until_ready(step(*arguments)), number=1, repeat=5)
    # XLA's plan lacks the workspace of a large backward, which is about as large as the query.
    memory = step.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return f"loss {loss:.5f}, {1e3 * min(seconds):.2f} ms, {peak / 2**20:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.triangle_attention", description=__doc__
    )
    usual = [32] if jax.default_backend() == "cpu" else [384, 768]
    parser.add_argument("--residues", type=int, nargs="+", default=usual)
    counts = parser.parse_args().residues
    if min(counts) < 1:
        parser.error("--residues must be at least 1")
    for residues in counts:
        for attend in (fused, plain):
            figures = measure(TriangleAttention(attend), residues)
            print(f"{residues} residues, {attend.__name__}: {figures}")


if __name__ == "__main__":
    main()

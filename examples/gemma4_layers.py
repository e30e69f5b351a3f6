"""Trains a small model with Gemma 4's pattern of layers, on rows of packed documents.

Five layers with a window and heads of 256 come before each global layer, whose heads have 512.
"""

import argparse
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import jax_fattn
from examples.decoder import Batch, Size, packed_batches

LOCAL_HEAD_SIZE, GLOBAL_HEAD_SIZE, LAYERS_IN_A_PATTERN = 256, 512, 6
SMALL = Size(layers=6, width=32, heads=2, vocabulary=64, tokens=64)
FULL = Size(layers=6, width=2048, heads=16, vocabulary=8192, tokens=8192)
OPTIMIZER = optax.adam(1e-3)

Attention = Callable[[Array, Array, Array, Array, int | None], Array]


def ours(
    query: Array, key: Array, value: Array, documents: Array, window: int | None, **options: Any
) -> Array:
    options["local_window_size"] = None if window is None else (window - 1, 0)
    return jax_fattn.attention(query, key, value, is_causal=True, segment_ids=documents, **options)


def global_layers_on_xla(
    query: Array, key: Array, value: Array, documents: Array, window: int | None
) -> Array:
    return ours(query, key, value, documents, window, implementation=None if window else "xla")


def plain(query: Array, key: Array, value: Array, documents: Array, window: int | None) -> Array:
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=documents[:, None, :, None] == documents[:, None, None, :],
        is_causal=True,
        local_window_size=None if window is None else (window - 1, 0),
    )


ATTENTIONS: dict[str, Attention] = {"jax_fattn": ours, "xla": global_layers_on_xla, "jax.nn": plain}


def rotated(x: Array, positions: Array) -> Array:
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 1e4 ** -jnp.linspace(0, 1, half)[None, None, None]
    low, high, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


class Layer(nn.Module):
    size: Size
    attention: Attention
    is_global: bool

    @nn.compact
    def __call__(self, x: Array, batch: Batch) -> Array:
        size, norm = self.size, functools.partial(nn.RMSNorm, dtype=x.dtype)
        dense = functools.partial(nn.DenseGeneral, use_bias=False, dtype=x.dtype)
        head_size, group = (GLOBAL_HEAD_SIZE, 8) if self.is_global else (LOCAL_HEAD_SIZE, 2)
        kv_heads, normed = max(size.heads // group, 1), norm()(x)
        query, key, value = (
            norm()(dense((heads, head_size))(normed)) for heads in (size.heads, kv_heads, kv_heads)
        )
        query, key = rotated(query, batch.positions), rotated(key, batch.positions)
        window = None if self.is_global else size.tokens // 8
        out = self.attention(query, key, value, batch.documents, window)
        x += dense(size.width, axis=(-2, -1))(out)
        return x + dense(size.width)(nn.gelu(dense(4 * size.width)(norm()(x))))


class Model(nn.Module):
    size: Size
    attention: Attention

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        embedding = nn.Embed(self.size.vocabulary, self.size.width, jnp.bfloat16)
        x = embedding(batch.tokens)
        for number in range(1, self.size.layers + 1):
            x = Layer(self.size, self.attention, number % LAYERS_IN_A_PATTERN == 0)(x, batch)
        return embedding.attend(nn.RMSNorm(dtype=x.dtype)(x))


def train_step(model: Model, state: Any, batch: Batch) -> tuple[Any, Array, Array]:
    def loss_of(parameters: Any) -> Array:
        logits = jnp.asarray(model.apply(parameters, batch), jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()

    parameters, moments = state
    loss, gradients = jax.value_and_grad(loss_of)(parameters)
    updates, moments = OPTIMIZER.update(gradients, moments)
    return (optax.apply_updates(parameters, updates), moments), loss, optax.tree.norm(gradients)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention", choices=ATTENTIONS, default="jax_fattn")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--small", action="store_true", help="a size for a CPU")
    arguments = parser.parse_args()
    size = SMALL if arguments.small else FULL
    batches = list(itertools.islice(packed_batches(size, rows=1), arguments.steps))
    model = Model(size, ATTENTIONS[arguments.attention])
    shapes = jax.eval_shape(lambda: batches[0])
    parameters = dataclasses.replace(model, attention=plain).lazy_init(jax.random.key(0), shapes)
    state = parameters, OPTIMIZER.init(parameters)
    step = jax.jit(functools.partial(train_step, model), donate_argnums=0)
    compiled, results, seconds = step.lower(state, shapes).compile(), [], []
    for batch in batches:
        start = time.perf_counter()
        state, loss, norm = compiled(state, batch)
        results.append((float(loss), float(norm)))
        seconds.append(time.perf_counter() - start)
    memory: Any = compiled.memory_analysis()
    print(
        f"loss {results[0][0]:.4f} -> {results[-1][0]:.4f}, first gradient's norm "
        f"{results[0][1]:.4f}, {1e3 * statistics.median(seconds):.1f} ms for a step, "
        f"{memory.temp_size_in_bytes / 2**30:.1f} GiB of temporaries"
    )


if __name__ == "__main__":
    main()

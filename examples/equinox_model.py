"""Swaps each `eqx.nn.MultiheadAttention` of a model, and trains a small one both ways."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

import jax_fattn


class FusedAttention(eqx.Module):
    """It has the leaves of the layer that it wraps, so checkpoints load both ways."""

    layer: eqx.nn.MultiheadAttention

    def __call__(
        self,
        query: Array,
        key_: Array,
        value: Array,
        mask: Array | None = None,
        *,
        key: Array | None = None,
        inference: bool | None = None,
        process_heads: Callable[..., Any] | None = None,
    ) -> Array:
        layer = self.layer
        inputs = (layer.query_proj, query), (layer.key_proj, key_), (layer.value_proj, value)
        heads = (jax.vmap(f)(x).reshape(len(x), layer.num_heads, -1) for f, x in inputs)
        is_inference = layer.dropout.inference if inference is None else inference
        rate = 0.0 if is_inference else layer.dropout.p
        query, key_, value = process_heads(*heads) if process_heads else heads
        mask = None if mask is None else mask.astype(bool)
        out = jax_fattn.attention(query, key_, value, mask=mask, dropout_rate=rate, dropout_rng=key)
        return jax.vmap(layer.output_proj)(out.reshape(len(out), -1))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "layer"), name)


def fused(model: Any) -> Any:
    return jax.tree.map(
        lambda x: FusedAttention(x) if isinstance(x, eqx.nn.MultiheadAttention) else x,
        model,
        is_leaf=lambda x: isinstance(x, eqx.nn.MultiheadAttention | FusedAttention),
    )


class LanguageModel(eqx.Module):
    """Of Equinox's own layers, for one row of tokens. A prefix's tokens all see each other."""

    embed: eqx.nn.Embedding
    rotate: eqx.nn.RotaryPositionalEmbedding
    layers: list[eqx.nn.MultiheadAttention]

    def __init__(self, key: Array, words: int = 50, heads: int = 4, head_size: int = 32):
        first, *keys = jax.random.split(key, 3)
        self.embed = eqx.nn.Embedding(words, heads * head_size, key=first)
        self.rotate = eqx.nn.RotaryPositionalEmbedding(head_size)
        self.layers = [eqx.nn.MultiheadAttention(heads, heads * head_size, key=x) for x in keys]

    def __call__(self, tokens: Array, prefix: Array) -> Array:
        x, place = jax.vmap(self.embed)(tokens), jnp.arange(len(tokens))
        mask = place[None] <= jnp.maximum(place, prefix - 1)[:, None]
        rotate = jax.vmap(self.rotate, 1, 1)
        for layer in self.layers:
            x += layer(x, x, x, mask, process_heads=lambda q, k, v: (rotate(q), rotate(k), v))
        return x @ self.embed.weight.T / x.shape[-1]


def loss_of(model: LanguageModel, tokens: Array, prefixes: Array) -> Array:
    logits = jax.vmap(model)(tokens[:, :-1], prefixes)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train(model: LanguageModel, steps: int = 20) -> list[float]:
    """On rows that count upwards."""
    tokens, prefixes = (jnp.arange(129)[None] + jnp.arange(4)[:, None]) % 50, jnp.arange(4) * 30
    optimizer = optax.adam(3e-3)
    state, losses = optimizer.init(eqx.filter(model, eqx.is_array)), []

    @eqx.filter_jit
    def step(model: LanguageModel, state: Any) -> Any:
        loss, grads = eqx.filter_value_and_grad(loss_of)(model, tokens, prefixes)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state, loss

    for _ in range(steps):
        model, state, loss = step(model, state)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    stock = LanguageModel(jax.random.key(0))
    for name, model in (("Equinox's own", stock), ("jax_fattn", fused(stock))):
        first, *_, last = train(model)
        print(f"{name}: loss {first:.4f} -> {last:.4f}")

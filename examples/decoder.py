"""A flax decoder for packed documents, its training step, and data for it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jax_fattn.flax

ATTENTIONS = ("jax_fattn", "flax", "jax.nn")
OPTIMIZER = optax.adamw(optax.linear_schedule(0, 3e-4, 20))


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    vocabulary: int
    tokens: int


SMALL = Size(layers=2, width=128, heads=2, vocabulary=64, tokens=256)
FULL = Size(layers=24, width=1024, heads=16, vocabulary=50304, tokens=4096)  # 358M parameters.


class Batch(NamedTuple):
    tokens: Any
    targets: Any
    positions: Any  # Within a document.
    documents: Any  # Equal for the tokens of one document.


def _jax_nn_cudnn(query: Array, key: Array, value: Array, mask: Array) -> Array:
    return jax.nn.dot_product_attention(query, key, value, mask=mask, implementation="cudnn")


class Decoder(nn.Module):
    size: Size
    attention: str = "jax_fattn"

    def attend(self, x: Array, documents: Array) -> Array:
        heads, dtype = self.size.heads, x.dtype
        if self.attention == "jax_fattn":
            module = jax_fattn.flax.linen.MultiHeadDotProductAttention(heads, dtype=dtype)
            return module(x, is_causal=True, segment_ids=documents)
        same_document = nn.make_attention_mask(documents, documents, jnp.equal)
        mask = nn.combine_masks(same_document, nn.make_causal_mask(documents), dtype=bool)
        function: Any = nn.dot_product_attention if self.attention == "flax" else _jax_nn_cudnn
        return nn.MultiHeadDotProductAttention(heads, dtype, attention_fn=function)(x, mask=mask)

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        size, dtype = self.size, jnp.bfloat16
        embedding = nn.Embed(size.vocabulary, size.width, dtype)
        x = embedding(batch.tokens) + nn.Embed(size.tokens, size.width, dtype)(batch.positions)
        for _ in range(size.layers):
            x += self.attend(nn.LayerNorm(dtype=dtype)(x), batch.documents)
            hidden = nn.Dense(4 * size.width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))
            x += nn.Dense(size.width, dtype=dtype)(nn.gelu(hidden))
        return embedding.attend(nn.LayerNorm(dtype=dtype)(x))


def initial_state(size: Size) -> tuple[Any, Any]:
    """The parameters are the same tree, whichever attention uses them."""
    # Not under jit, where XLA would take minutes to compile a random draw for every layer.
    tokens = jax.ShapeDtypeStruct((1, 8), jnp.int32)
    parameters = Decoder(size).lazy_init(jax.random.key(0), Batch(tokens, tokens, tokens, tokens))
    return parameters, OPTIMIZER.init(parameters)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train_step(model: Decoder, state: tuple[Any, Any], batch: Batch) -> tuple[Any, Array]:
    def loss_of(parameters: Any) -> Array:
        logits = jnp.asarray(model.apply(parameters, batch), jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()

    parameters, moments = state
    loss, gradients = jax.value_and_grad(loss_of)(parameters)
    updates, moments = OPTIMIZER.update(gradients, moments, parameters)
    return (optax.apply_updates(parameters, updates), moments), loss


def packed_batches(size: Size, rows: int) -> Iterator[Batch]:
    """Each document repeats a phrase of its own, so a model gains from attending within it."""
    rng = np.random.default_rng(0)

    def row() -> np.ndarray:
        pieces: list[np.ndarray] = []
        while sum(len(piece) for piece in pieces) < size.tokens:
            length = 2 + int(rng.lognormal(np.log(size.tokens / 8), 1))
            text = np.resize(rng.zipf(1.3, 12) % size.vocabulary, length + 1)
            fields = text[:-1], text[1:], np.arange(length), np.full(length, len(pieces))
            pieces.append(np.stack(fields, -1))
        return np.concatenate(pieces)[: size.tokens].astype(np.int32)

    while True:
        yield Batch(*np.moveaxis(np.stack([row() for _ in range(rows)]), -1, 0))

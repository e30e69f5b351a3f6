"""Trains a layer whose indexer chooses each query's keys, as in DeepSeek V3.2.

Every key has a tag and a payload. A query has the tag of one key, and must give its payload.
Attention learns that from the few lists that have the planted key by luck. The indexer learns from
attention's key weights alone, until nearly every list has it.
"""

import argparse
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import jax_fattn


class Size(NamedTuple):
    queries: int
    keys: int
    listed: int  # A query's list has so many keys.
    heads: int
    latent: int
    learning_rate: float


SMALL = Size(queries=128, keys=128, listed=16, heads=2, latent=32, learning_rate=1e-2)
FULL = Size(queries=1024, keys=512, listed=64, heads=32, latent=512, learning_rate=2e-3)
FEATURES, INDEXER_HEADS, INDEXER_SIZE = 16, 4, 32


class Layer(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, questions: Array, memory: Array) -> tuple[Array, Array, Array]:
        """Gives the answers, the indexer's loss, and the lists."""
        size, dense = self.size, functools.partial(nn.DenseGeneral, use_bias=False)
        probes, marks = dense((INDEXER_HEADS, INDEXER_SIZE))(questions), dense(INDEXER_SIZE)(memory)
        matches = nn.relu(jnp.einsum("thd,sd->ths", probes, marks)) * INDEXER_SIZE**-0.5
        scores, indices = jax.lax.top_k(matches.mean(1), size.listed)

        out, weights = jax_fattn.attention(
            dense((size.heads, size.latent), dtype=jnp.bfloat16)(questions),
            dense((1, size.latent), dtype=jnp.bfloat16)(memory),
            None,
            value_head_size=size.latent,
            key_indices=indices,
            return_key_weights=True,
        )
        divergence = optax.losses.kl_divergence(nn.log_softmax(scores), weights / size.heads)
        return dense(FEATURES)(out.mean(1)), divergence.mean(), indices


def draw(rng: Array, size: Size) -> tuple[Array, Array, Array]:
    """The questions, the keys' tags beside their payloads, and the planted keys."""
    of_memory, of_planted = jax.random.split(rng)
    memory = jax.random.normal(of_memory, (size.keys, 2 * FEATURES))
    planted = jax.random.randint(of_planted, (size.queries,), 0, size.keys)
    return memory[planted, :FEATURES], memory, planted


def train_step(layer: Layer, state: Any, rng: Array) -> tuple[Any, tuple[Array, Array]]:
    """Also gives the answers' error, and the share of the lists that have the planted key."""
    questions, memory, planted = draw(rng, layer.size)

    def loss_of(parameters: Any) -> tuple[Array, tuple[Array, Array]]:
        results: Any = layer.apply(parameters, questions, memory)
        answers, indexer_loss, indices = results
        error = jnp.square(answers - memory[planted, FEATURES:]).mean()
        return error + indexer_loss, (error, (indices == planted[:, None]).any(-1).mean())

    parameters, moments = state
    gradients, found = jax.grad(loss_of, has_aux=True)(parameters)
    updates, moments = optax.adam(layer.size.learning_rate).update(gradients, moments)
    return (optax.apply_updates(parameters, updates), moments), found


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(size: Size, steps: int) -> tuple[Array, Array]:
    layer, rngs = Layer(size), jax.random.split(jax.random.key(0), steps)
    parameters = layer.init(jax.random.key(1), *draw(rngs[0], size)[:2])
    state = parameters, optax.adam(size.learning_rate).init(parameters)
    return jax.lax.scan(functools.partial(train_step, layer), state, rngs)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--small", action="store_true", help="a size for a CPU")
    arguments = parser.parse_args()
    errors, shares = train(SMALL if arguments.small else FULL, arguments.steps)
    for step in (*range(0, arguments.steps - 1, 100), arguments.steps - 1):
        print(f"step {step}: error {errors[step]:.3f}, planted key in {shares[step]:.0%} of lists")


if __name__ == "__main__":
    main()

"""Trains a small MeanFlow model (Geng et al., 2025), whose loss takes a jvp through attention.

The model learns to turn noise into a sine wave of random phase, in one step.
"""

import argparse
import functools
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

ATTENTIONS: dict[str, Callable[..., Array]] = {
    "jax_fattn": jax_fattn.attention,
    "xla": functools.partial(jax_fattn.attention, implementation="xla"),
    "jax.nn": jax.nn.dot_product_attention,
}
FEATURES, HEAD_SIZE = 8, 64
OPTIMIZER = optax.adam(1e-3)


class MeanVelocity(nn.Module):
    """The mean velocity of the flow from time `r` to time `t`, at `z`."""

    attention: Callable[..., Array]
    heads: int
    layers: int

    @nn.compact
    def __call__(self, z: Array, r: Array, t: Array) -> Array:
        dense, width = functools.partial(nn.Dense, dtype=jnp.bfloat16), self.heads * HEAD_SIZE
        norm = functools.partial(nn.RMSNorm, dtype=jnp.bfloat16)
        places = self.param("places", nn.initializers.normal(0.1), (1, z.shape[1], width))
        x = (
            dense(width)(z)
            + dense(width)(jnp.concatenate([t, t - r], -1))
            + places.astype(jnp.bfloat16)
        )
        for _ in range(self.layers):
            vectors = dense(3 * width)(norm()(x)).reshape(*x.shape[:2], 3, self.heads, HEAD_SIZE)
            x += dense(width)(self.attention(*jnp.unstack(vectors, axis=2)).reshape(x.shape))
            x += dense(width)(nn.gelu(dense(4 * width)(norm()(x))))
        return nn.Dense(FEATURES, kernel_init=nn.initializers.zeros)(norm()(x))


def waves(key: Array, rows: int, tokens: int) -> Array:
    phase = jax.random.uniform(key, (rows, 1, FEATURES))
    return jnp.sin(2 * jnp.pi * (jnp.linspace(0, 1, tokens)[None, :, None] + phase))


def loss_of(model: MeanVelocity, parameters: Any, data: Array, key: Array) -> Array:
    for_noise, for_times = jax.random.split(key)
    noise = jax.random.normal(for_noise, data.shape)
    r, t = jax.random.uniform(for_times, (2, len(data), 1, 1)).sort(0)
    r = jnp.where(jnp.arange(len(data))[:, None, None] % 4, t, r)  # Most rows learn the plain flow.
    z, velocity = (1 - t) * data + t * noise, noise - data
    mean, change = jax.jvp(
        functools.partial(model.apply, parameters),
        (z, r, t),
        (velocity, jnp.zeros_like(r), jnp.ones_like(t)),
    )
    target = jax.lax.stop_gradient(velocity - (t - r) * change)
    return jnp.square(mean - target).mean()


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def train_step(
    model: MeanVelocity, shape: tuple[int, int], state: Any, key: Array
) -> tuple[Any, Array]:
    (parameters, moments), (for_data, for_loss) = state, jax.random.split(key)
    loss, grads = jax.value_and_grad(loss_of, 1)(
        model, parameters, waves(for_data, *shape), for_loss
    )
    updates, moments = OPTIMIZER.update(grads, moments)
    return (optax.apply_updates(parameters, updates), moments), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention", choices=ATTENTIONS, default="jax_fattn")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--small", action="store_true", help="a size for a CPU")
    arguments = parser.parse_args()
    rows, tokens, heads, layers = (8, 32, 1, 1) if arguments.small else (8, 4096, 8, 4)
    model = MeanVelocity(ATTENTIONS[arguments.attention], heads, layers)
    times = jnp.zeros((1, 1, 1))
    parameters = jax.jit(model.init)(
        jax.random.key(0), jnp.zeros((1, tokens, FEATURES)), times, times
    )
    state, losses, seconds = (parameters, OPTIMIZER.init(parameters)), [], []
    for key in jax.random.split(jax.random.key(1), arguments.steps):
        start = time.perf_counter()
        state, loss = train_step(model, (rows, tokens), state, key)
        losses.append(float(loss))
        seconds.append(time.perf_counter() - start)
    last, step = statistics.fmean(losses[-5:]), 1e3 * statistics.median(seconds)
    print(f"loss {losses[0]:.3f} -> {last:.3f}, {step:.1f} ms for a step")


if __name__ == "__main__":
    main()

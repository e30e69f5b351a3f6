"""Google's Gemma 3, from its `gemma` package, with attention swapped and nothing else changed.

It times a training step on text with images, before and after, and compares the results. The
weights are random.
"""

import argparse
import contextlib
import dataclasses
import functools
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gemma import gm
from jax import Array

import jax_fattn
import jax_fattn.flax


def attend(layer: Any, x: Array, positions: Array, mask: Array) -> Array:
    """In place of a `gm.nn.Attention`. Its mask is causal, but for the tokens of one image."""
    rotate = functools.partial(
        gm.math.apply_rope,
        positions=positions,
        base_frequency=layer.rope_base_frequency,
        scale_factor=layer.rope_scale_factor,
    )
    query = layer.q_einsum("btd,ndh->btnh", x)
    key, value = layer.kv_einsum("btd,ckdh->cbtkh", x)
    query, key = rotate(layer._query_norm(query)), rotate(layer._key_norm(key))
    if layer.attn_type == gm.nn.AttentionType.LOCAL_SLIDING:
        mask &= abs(positions[:, :, None] - positions[:, None]) < layer.sliding_window_size
    scale = layer.query_pre_attn_scalar
    out = jax_fattn.attention(query, key, value, mask=mask[:, None], scale=scale)
    return layer.attn_vec_einsum("btnh,nhd->btd", out)


def _swap(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    if isinstance(module, gm.nn.Attention) and context.method_name == "__call__":
        x, positions, cache, mask = args
        if cache is None:
            return None, attend(module, x, positions, mask)
    if isinstance(module, nn.MultiHeadDotProductAttention):  # In the encoder of images.
        vars(module)["attention_fn"] = jax_fattn.flax.attention_fn
    return method(*args, **kwargs)


@contextlib.contextmanager
def fused() -> Iterator[None]:
    """Whatever is traced in here gets our attention."""
    jax.clear_caches()  # The model jits itself, and its traces do not depend on interceptors.
    try:
        with nn.intercept_methods(_swap):
            yield
    finally:
        jax.clear_caches()


def small_model() -> Any:
    config = gm.nn.Gemma3_4B().config
    eyes = config.vision_encoder
    encoder = eyes.siglip_encoder.clone(width=32, depth=1, mlp_dim=64, num_heads=2)
    eyes = eyes.clone(
        siglip_encoder=encoder,
        siglip_exit=eyes.siglip_exit.clone(output_length=16),
        num_mm_tokens_per_image_prepool=64,
        num_mm_tokens_per_image=16,
        image_height=112,
        image_width=112,
    )
    sizes = {"embed_dim": 32, "hidden_dim": 64, "head_dim": 16, "sliding_window_size": 24}
    layers = config.attention_types[4:6]  # One with a window, and one without.
    config = dataclasses.replace(config, **sizes, attention_types=layers, vision_encoder=eyes)
    return gm.nn.Gemma3_4B(config=config, dtype=jnp.float32)


def random_batch(model: Any, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """One row with two images, which has so many tokens once they are inserted."""
    rng, eyes = np.random.default_rng(0), model.config.vision_encoder
    text = rng.integers(1000, 2000, (1, tokens - 2 * (eyes.num_mm_tokens_per_image + 3)), np.int32)
    text[0, [5, text.size // 2]] = gm.text.Gemma3Tokenizer.special_tokens.START_OF_IMAGE
    return text, rng.integers(0, 256, (1, 2, eyes.image_height, eyes.image_width, 3), np.uint8)


def random_weights(model: Any, text: Array, images: Array) -> Any:
    """The model's own `init` takes minutes to compile."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), text, images=images)
    leaves, tree = jax.tree.flatten(shapes)
    keys = jax.random.split(jax.random.key(0), len(leaves))
    pairs = zip(keys, leaves, strict=True)
    return jax.tree.unflatten(
        tree, [0.02 * jax.random.normal(key, x.shape, x.dtype) for key, x in pairs]
    )


def loss_of(model: Any, variables: Any, text: Array, images: Array) -> Array:
    logits = model.apply(variables, text, images=images).logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], text[:, 1:]).mean()


def lower_step(model: Any, *arguments: Any) -> Any:
    def step(variables: Any, *batch: Array) -> Any:
        loss, grads = jax.value_and_grad(loss_of, 1)(model, variables, *batch)
        norm = optax.tree.norm(optax.tree.cast(grads, jnp.float32))
        return jax.tree.map(lambda x, dx: x - 1e-3 * dx, variables, grads), loss, norm

    return jax.jit(step).lower(*arguments)


def measure(step: Any, *arguments: Any) -> str:
    _, loss, norm = jax.block_until_ready(step(*arguments))
    seconds = timeit.repeat(lambda: jax.block_until_ready(step(*arguments)), number=1, repeat=5)
    gib = step.memory_analysis().temp_size_in_bytes / 2**30
    return f"loss {loss:.4f}, gradient {norm:.4f}, {1e3 * min(seconds):.1f} ms, {gib:.1f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.gemma3", description=__doc__)
    parser.add_argument("--small", action="store_true", default=jax.default_backend() == "cpu")
    is_small = parser.parse_args().small
    model = small_model() if is_small else gm.nn.Gemma3_4B()
    text, images = jax.device_put(random_batch(model, 128 if is_small else 4096))
    arguments = random_weights(model, text, images), text, images
    print("Gemma's own:", measure(lower_step(model, *arguments).compile(), *arguments))
    with fused():
        lowered = lower_step(model, *arguments)
    print("jax_fattn:", measure(lowered.compile(), *arguments))


if __name__ == "__main__":
    main()

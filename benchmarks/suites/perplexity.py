"""GPT-2's perplexity with each 8-bit kernel, and the errors of its layers' attention.

The text is that of Python's built-in help. The model is too small for 8 bits to be faster, so they
are forced.
"""

import functools
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fattn
from examples import gpt2
from jax_fattn._engines import tuning

ROWS = 32
_FORCED, _WIDENED = tuning.Tuning(first="eight bits"), tuning.Tuning(without=("eight bits",))
# Each has its quantization, whether its inputs are FP8, and its tuning.
KERNELS = {
    "bfloat16": (None, False, _FORCED),
    "int8": ("int8", False, _FORCED),
    "int8_fp8": ("int8_fp8", False, _FORCED),
    "e4m3 inputs": (None, True, _FORCED),
    "e4m3 inputs, widened": (None, True, _WIDENED),
}


def attend(kernel: str, *arrays: Array) -> Array:
    quantization, is_fp8, _ = KERNELS[kernel]
    call: Any = functools.partial(jax_fattn.attention, is_causal=True, quantization=quantization)
    if not is_fp8:
        return call(*arrays)
    factors = [abs(x).max().astype(jnp.float32) / 448 for x in arrays]
    stored = [
        (x / factor).astype(jnp.float8_e4m3fn) for x, factor in zip(arrays, factors, strict=True)
    ]
    # XLA would else skip a rounding that is widened again.
    rounded = jax.lax.optimization_barrier
    # The output keeps the values' factor, which uses more of its range.
    out = rounded(call(*rounded(stored), descale=(*factors[:2], 1)))
    return (out.astype(jnp.float32) * factors[2]).astype(jnp.bfloat16)


@functools.partial(jax.jit, static_argnums=0)
def loss_and_errors(kernel: str, parameters: Any, tokens: Array) -> tuple[Array, Array]:
    """An error is a share of the norm of a layer's output, against bfloat16 on the same inputs."""
    errors = []

    def attention_fn(query: Array, key: Array, value: Array, **_: Any) -> Array:
        out, exact = (
            attend(x, query, key, value).astype(jnp.float32) for x in (kernel, "bfloat16")
        )
        errors.append(jnp.linalg.norm(out - exact) / jnp.linalg.norm(exact))
        return out.astype(query.dtype)

    # Only attention is narrow, so that the other layers' rounding hides nothing.
    def narrow_attention(*arrays: Array, **_: Any) -> Array:
        return attention_fn(*(x.astype(jnp.bfloat16) for x in arrays)).astype(jnp.float32)

    model = gpt2.GPT2(narrow_attention)
    logits: Any = model.apply({"params": parameters}, tokens, jnp.arange(tokens.shape[1]))
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), tokens[:, 1:, None], -1)
    return -chosen.mean(), jnp.stack(errors)


def text_as_tokens() -> np.ndarray:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(gpt2.download("tokenizer.json")).compile()
    text = " ".join(" ".join(topics.values()).split())
    return np.array(list(tokenizer.encode(text).ids)[: ROWS * gpt2.POSITIONS]).reshape(ROWS, -1)


def report(parameters: Any, tokens: np.ndarray) -> None:
    parameters = jax.device_put(parameters)
    for kernel, (_, _, choices) in KERNELS.items():
        with tuning.use(choices):
            found = [
                loss_and_errors(kernel, parameters, x)
                for x in np.split(tokens, len(tokens) // 4 or 1)
            ]
        loss, errors = (np.mean(x, 0) for x in zip(*found, strict=True))
        layers = f"median {np.median(errors):.1%}, worst {errors.max():.1%}"
        print(f"{kernel}: perplexity {np.exp(loss):.3f}; its layers' errors: {layers}", flush=True)


if __name__ == "__main__":
    report(gpt2.pretrained_parameters(), text_as_tokens())

"""GPT-2 generates text with flax's key/value cache, and with jax_fattn as its attention_fn."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fattn.flax

MODEL = "openai-community/gpt2"
LAYERS, WIDTH, HEADS, VOCABULARY, POSITIONS = 12, 768, 12, 50257, 1024


class GPT2(nn.Module):
    attention_fn: Callable[..., Array] = jax_fattn.flax.attention_fn
    dtype: Any = jnp.float32
    decode: bool = False

    @nn.compact
    def __call__(self, tokens: Array, positions: Array) -> Array:
        norm = functools.partial(nn.LayerNorm, epsilon=1e-5, dtype=self.dtype)
        embedding = nn.Embed(VOCABULARY, WIDTH, self.dtype, name="wte")
        x = embedding(tokens) + nn.Embed(POSITIONS, WIDTH, self.dtype, name="wpe")(positions)
        mask = None if self.decode else nn.make_causal_mask(tokens)
        for i in range(LAYERS):
            x += nn.MultiHeadDotProductAttention(
                HEADS,
                self.dtype,
                attention_fn=self.attention_fn,
                decode=self.decode,
                name=f"attn{i}",
            )(norm(name=f"ln_1{i}")(x), mask=mask)
            hidden = nn.Dense(4 * WIDTH, dtype=self.dtype, name=f"c_fc{i}")(
                norm(name=f"ln_2{i}")(x)
            )
            x += nn.Dense(WIDTH, dtype=self.dtype, name=f"c_proj{i}")(nn.gelu(hidden))
        return embedding.attend(norm(name="ln_f")(x))


def download(filename: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MODEL, filename)


def pretrained_parameters() -> dict[str, Any]:
    from safetensors.numpy import load_file

    stored = load_file(download("model.safetensors"))

    def layer(name: str, weight: str = "kernel") -> dict[str, Any]:
        return {weight: stored[f"{name}.weight"], "bias": stored[f"{name}.bias"]}

    tree: dict[str, Any] = {
        name: {"embedding": stored[f"{name}.weight"]} for name in ("wte", "wpe")
    }
    tree["ln_f"] = layer("ln_f", "scale")
    for i in range(LAYERS):
        tree |= {f"{name}{i}": layer(f"h.{i}.{name}", "scale") for name in ("ln_1", "ln_2")}
        tree |= {f"{name}{i}": layer(f"h.{i}.mlp.{name}") for name in ("c_fc", "c_proj")}
        joint, out = layer(f"h.{i}.attn.c_attn"), layer(f"h.{i}.attn.c_proj")
        kernels = joint["kernel"].reshape(WIDTH, 3, HEADS, -1)
        biases = joint["bias"].reshape(3, HEADS, -1)
        tree[f"attn{i}"] = {
            name: {"kernel": kernels[:, part], "bias": biases[part]}
            for part, name in enumerate(("query", "key", "value"))
        } | {"out": out | {"kernel": out["kernel"].reshape(HEADS, -1, WIDTH)}}
    return tree


def random_parameters() -> Any:
    rng, tokens = np.random.default_rng(0), jnp.zeros((1, 1), jnp.int32)
    shapes = jax.eval_shape(GPT2().init, jax.random.key(0), tokens, tokens)["params"]

    def draw(path: Any, x: jax.ShapeDtypeStruct) -> np.ndarray:
        return 0.03 * rng.standard_normal(x.shape, np.float32) + (path[-1].key == "scale")

    return jax.tree.map_with_path(draw, shapes)


@functools.partial(jax.jit, static_argnums=(0, 3))
def generate(model: GPT2, parameters: Any, prompt: Array, count: int) -> tuple[Array, Array]:
    """Greedy. Gives the prompt with `count` more tokens, and the logits after each but the last."""
    model, text = model.clone(decode=True), jnp.pad(prompt, (0, count))
    shapes = jax.eval_shape(model.init, jax.random.key(0), text[None], text[None])["cache"]

    def step(carry: tuple[Array, Any], position: Array) -> tuple[Any, Array]:
        text, cache = carry
        variables = {"params": parameters, "cache": cache}
        inputs = text[position].reshape(1, 1), position.reshape(1, 1)
        logits, changed = model.apply(variables, *inputs, mutable=["cache"])
        token = jnp.where(position + 1 < len(prompt), text[position + 1], logits.argmax())
        return (text.at[position + 1].set(token), changed["cache"]), logits[0, 0]

    cache = jax.tree.map(jnp.zeros_like, shapes)
    (text, _), logits = jax.lax.scan(step, (text, cache), jnp.arange(len(text) - 1))
    return text, logits


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.gpt2", description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--attention", choices=("jax_fattn", "flax"), default="jax_fattn")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    if arguments.random_weights:
        prompt = list(arguments.prompt.encode())
    else:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(download("tokenizer.json")).compile()
        prompt = list(tokenizer.encode(arguments.prompt).ids)
    if not 0 < len(prompt) <= len(prompt) + arguments.tokens <= POSITIONS:
        parser.error(f"the prompt cannot be empty, and with --tokens must fit {POSITIONS} tokens")

    model = GPT2(dtype=jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16)
    if arguments.attention == "flax":
        model = model.clone(attention_fn=nn.dot_product_attention)
    parameters = random_parameters() if arguments.random_weights else pretrained_parameters()
    text, _ = generate(model, parameters, jnp.array(prompt), arguments.tokens)
    print(text.tolist() if arguments.random_weights else tokenizer.decode(text.tolist()))


if __name__ == "__main__":
    main()

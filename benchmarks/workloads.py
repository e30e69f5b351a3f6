"""The benchmark's rows, as data. All are bfloat16 with normal random inputs."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

Inputs = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    tokens: int
    heads: tuple[int, int]  # Of the query, and of key and value.
    sizes: tuple[int, int]  # Of query and key, and of the value.
    causal: bool = False
    window: tuple[int, int] | None = None
    soft_cap: float | None = None
    bias: bool = False
    layout: Literal["full", "packed", "padded", "decode", "causal mask", "key mask"] = "full"
    dtype: Any = jnp.bfloat16
    is_skewed: bool = False  # The first sequence fills its row, and all others are short.

    @property
    def queries(self) -> int:
        return 1 if self.layout == "decode" else self.tokens

    def lengths(self) -> np.ndarray:
        """The length of every sequence. Packed rows hold several, and are full."""
        rng = np.random.default_rng(0)
        if self.is_skewed:
            count = self.batch - 1
            if self.layout == "padded":
                return np.array([self.tokens, *rng.integers(1, self.tokens // 8 + 1, count)])
            row = np.diff([*range(0, self.tokens, 100), self.tokens])
            return np.array([self.tokens, *np.tile(row, count)])
        if self.layout == "padded":
            return rng.integers(self.tokens // 8, self.tokens + 1, self.batch)
        if self.layout != "packed":
            return np.full(self.batch, self.tokens)
        lengths = []
        for _ in range(self.batch):
            room = self.tokens
            while room:
                lengths.append(min(room, max(1, int(rng.lognormal(6.4, 1)))))
                room -= lengths[-1]
        return np.array(lengths)

    def inputs(self) -> Inputs:
        (q_heads, kv_heads), (size, v_size) = self.heads, self.sizes
        shapes = {
            "query": (self.batch, self.queries, q_heads, size),
            "key": (self.batch, self.tokens, kv_heads, size),
            "value": (self.batch, self.tokens, kv_heads, v_size),
            "dout": (self.batch, self.queries, q_heads, v_size),
        }
        if self.bias:
            shapes["bias"] = (1, q_heads, self.tokens, self.tokens)
        inputs = {
            name: jax.random.normal(jax.random.key(seed), shape).astype(self.dtype)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        lengths = self.lengths()
        if self.layout in ("padded", "decode"):
            inputs["lengths"] = jnp.asarray(lengths, jnp.int32)
        elif self.layout == "packed":
            bounds = np.cumsum([0, *lengths])
            ids = np.repeat(np.arange(len(lengths)), lengths).reshape(self.batch, -1)
            starts = bounds[ids] % self.tokens
            for name, x in (("ids", ids), ("bounds", bounds), ("starts", starts)):
                inputs[name] = jnp.asarray(x, jnp.int32)
        elif self.layout == "causal mask":
            inputs["mask"] = jnp.tril(jnp.ones((self.batch, 1, self.tokens, self.tokens), bool))
        elif self.layout == "key mask":
            shape = (self.batch, 1, 1, self.tokens)
            inputs["mask"] = jax.random.bernoulli(jax.random.key(9), 0.9, shape)
        return inputs

    def flops(self, training: bool) -> float:
        """Counts only the pairs of query and key that a band or the lengths leave visible."""
        lengths = self.lengths().astype(float)
        if self.layout == "decode":
            pairs = lengths.sum()
        elif self.causal or self.layout == "causal mask":
            reach = np.minimum(lengths, self.window[0] + 1 if self.window else np.inf)
            pairs = (reach * (reach + 1) / 2 + (lengths - reach) * reach).sum()
        else:
            pairs = np.square(lengths).sum()
        size, v_size = self.sizes
        return 2 * pairs * self.heads[0] * (4 * size + 3 * v_size if training else size + v_size)

    def cache_bytes(self) -> int:
        return 2 * self.batch * self.tokens * self.heads[1] * sum(self.sizes)


LLAMA = Workload("llama", 2, 8192, (32, 8), (128, 128), causal=True)
DECODE = Workload("decode", 16, 8192, (32, 8), (128, 128), layout="decode")

ROWS = [
    LLAMA,
    Workload("dit", 2, 4608, (24, 24), (128, 128)),
    Workload("gpt2", 16, 1024, (12, 12), (64, 64), causal=True),
    Workload("mla", 2, 4096, (32, 32), (192, 128), causal=True),
    Workload("head256", 2, 8192, (8, 4), (256, 256), causal=True),
    dataclasses.replace(LLAMA, name="window", window=(1023, 0)),
    Workload("softcap", 2, 8192, (16, 8), (128, 128), causal=True, soft_cap=50.0),
    dataclasses.replace(LLAMA, name="packed", batch=4, layout="packed"),
    Workload("padded", 64, 512, (16, 16), (64, 64), layout="padded"),
    Workload("bias", 8, 2048, (16, 16), (64, 64), bias=True),
    Workload("long", 1, 262144, (1, 1), (64, 64)),
    DECODE,
    dataclasses.replace(LLAMA, name="flaxmask", causal=False, layout="causal mask"),
    Workload("pair", 384, 384, (4, 4), (32, 32), bias=True, layout="key mask"),
]

"""A workload: the shapes and options of one call, with its normal random inputs and its cost."""

import collections
import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.key_lists import Lists
from benchmarks.harness.masks import Mask, Shape
from benchmarks.harness.scores import Score
from jax_fattn._api.keywords import Quantization

Inputs = dict[str, Any]

TRAINED = ("query", "key", "value", "bias", "sinks", "table")
_PIECES = 16
_FP8_VALUES = 16  # Smaller ones would give long rows an output of subnormal FP8.


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    tokens: int  # For a cache, the most keys that a row holds.
    heads: tuple[int, int]  # Of the query, and of key and value.
    sizes: tuple[int, int]  # Of query and key, and of the value.
    causal: bool = False
    window: tuple[int, int] | None = None
    soft_cap: float | None = None
    bias: bool = False
    sinks: bool = False
    dropout: float = 0.0
    reproducible: bool = False
    mask: Mask | None = None
    is_mask_mod: bool = False  # We get the mask's rule, and not its array.
    score: Score | None = None
    lists: Lists | None = None
    quantization: Quantization = None  # The peers compute in 16 bits.
    dtype: Any = jnp.bfloat16  # An FP8 cache has a bfloat16 query.
    # A cache is attended by each row's newest tokens, causally, and is not trained.
    layout: Literal["full", "packed", "padded", "cache"] = "full"
    cross_queries: int | None = None  # Of a full row that has no band, if not `tokens`.
    new_tokens: int | tuple[int, ...] = 1  # Of every row of a cache, or of each.
    page_size: int | None = None
    is_flat: bool = False  # The queries over pages lie end to end.
    shares_pool: bool = False  # A value is the start of its key.
    shortest: int | None = None  # Lengths are uniform from this up to `tokens`.
    lognormal: tuple[float, float] | None = None  # Or are drawn with this mean and deviation.
    is_skewed: bool = False  # Or the first sequence fills its row, and all others are short.

    def __post_init__(self) -> None:
        if self.mask and (self.causal or self.window or self.layout != "full"):
            raise ValueError(f"{self.name}: a mask must be all that hides keys, to count pairs.")
        if self.cross_queries and (
            self.mask or self.causal or self.window or self.layout != "full"
        ):
            raise ValueError(f"{self.name}: cross-attention must hide no keys, to count pairs.")
        if self.layout != "cache" and (self.page_size or self.new_tokens != 1):
            raise ValueError(f"{self.name}: only a cache has pages and new tokens.")
        if self.is_flat and not self.page_size:
            raise ValueError(f"{self.name}: flat queries need a page_size.")

    @property
    def queries(self) -> int:
        if self.layout == "cache":
            return int(np.max(self.new_tokens))
        return self.cross_queries or self.tokens

    @property
    def is_fp8(self) -> bool:
        return jnp.dtype(self.dtype).itemsize == 1

    @property
    def has_eight_bits(self) -> bool:
        return self.is_fp8 or self.quantization is not None

    @property
    def is_bottom_right(self) -> bool:
        """Whether positions matter in a cache. One query with no window simply sees all keys."""
        return self.layout == "cache" and (self.queries > 1 or self.window is not None)

    @property
    def mask_shape(self) -> Shape:
        return self.batch, self.heads[0], self.tokens

    def lengths(self) -> np.ndarray:
        """The keys of every sequence. Packed rows hold several, and are full."""
        rng = np.random.default_rng(0)
        if self.is_skewed:
            count = self.batch - 1
            if self.layout == "padded":
                return np.array([self.tokens, *rng.integers(1, self.tokens // 8 + 1, count)])
            row = np.diff([*range(0, self.tokens, 100), self.tokens])
            return np.array([self.tokens, *np.tile(row, count)])
        if self.layout == "packed":
            lengths = []
            for _ in range(self.batch):
                room = self.tokens
                while room:
                    length = int(rng.lognormal(*self.lognormal or (6.4, 1)))
                    lengths.append(min(room, max(1, length)))
                    room -= lengths[-1]
            return np.array(lengths)
        if self.layout == "full":
            return np.full(self.batch, self.tokens)
        if self.lognormal:
            drawn = rng.lognormal(*self.lognormal, self.batch).astype(int)
            return drawn.clip(self.new_tokens, self.tokens)
        shortest = self.shortest or (self.tokens // 8 if self.layout == "padded" else self.tokens)
        return rng.integers(shortest, self.tokens + 1, self.batch)

    def query_lengths(self) -> np.ndarray:
        if self.layout == "cache":
            return np.broadcast_to(self.new_tokens, self.batch)
        return self.lengths()

    def inputs(self) -> Inputs:
        (q_heads, kv_heads), (size, v_size) = self.heads, self.sizes
        integers = self._integers()
        keys = (self._pool_pages(), self.page_size) if self.page_size else (self.batch, self.tokens)
        shapes: dict[str, tuple[int, ...]] = {
            "query": (self.batch, self.queries, q_heads, size),
            "key": (*keys, kv_heads, size),
            "value": (*keys, kv_heads, v_size),
        }
        if self.is_flat:
            shapes["query"] = (int(self.query_lengths().sum()), q_heads, size)
        if self.shares_pool:
            del shapes["value"]
        if self.layout != "cache":
            shapes["dout"] = (self.batch, self.queries, q_heads, v_size)
        if self.bias:
            shapes["bias"] = (1, q_heads, self.tokens, self.tokens)
        dtypes = {"query": jnp.bfloat16} if self.is_fp8 and self.layout == "cache" else {}
        inputs = {
            name: _normal(seed, shape, dtypes.get(name, self.dtype))
            for seed, (name, shape) in enumerate(shapes.items())
        }
        if self.is_fp8 and self.layout != "cache":
            inputs["value"] = (inputs["value"].astype(jnp.float32) * _FP8_VALUES).astype(self.dtype)
            arrays = ("query", "key", "value")
            inputs |= {f"wide_{name}": inputs[name].astype(jnp.bfloat16) for name in arrays}
        inputs |= {name: jnp.asarray(x, jnp.int32) for name, x in integers.items()}
        if self.sinks:
            inputs["sinks"] = _normal(len(shapes), (q_heads,), jnp.float32)
        if self.dropout:
            inputs["rng"] = jax.random.key(0)
        if self.lists:
            sizes = self.batch, self.queries, self.tokens, kv_heads
            inputs["key_indices"] = self.lists.indices(*sizes, self.causal)
        if self.score:
            inputs["table"] = _normal(
                len(shapes), self.score.table_shape(self.mask_shape), jnp.float32
            )
        if self.mask and self.is_mask_mod:
            inputs |= {
                name: jnp.asarray(x) for name, x in self.mask.tables(self.mask_shape).items()
            }
        elif self.mask:
            inputs["mask"] = self.mask.array(self.mask_shape)
        if self.mask and self.mask.grain > 1 and not self.is_mask_mod:
            inputs["block_mask"] = self.mask.squares(self.mask_shape)
        if self.layout == "padded":
            inputs["dout"] = without_padding(inputs["dout"], inputs["lengths"])
        return inputs

    def _integers(self) -> dict[str, np.ndarray]:
        lengths = self.lengths()
        if self.layout == "full":
            return {}
        if self.layout == "packed":
            bounds = np.cumsum([0, *lengths])
            ids = np.repeat(np.arange(len(lengths)), lengths).reshape(self.batch, -1)
            return {"ids": ids, "bounds": bounds, "starts": bounds[ids] % self.tokens}
        integers = {"lengths": lengths}
        if self.is_flat:
            integers["bounds"] = np.cumsum([0, *self.query_lengths()])
        elif self.layout == "padded" or isinstance(self.new_tokens, tuple):
            integers["query_lengths"] = self.query_lengths()
        if self.page_size:
            is_used = np.arange(0, self.tokens, self.page_size) < lengths[:, None]
            pages = np.random.default_rng(0).permutation(self._pool_pages())
            integers["page_table"] = np.zeros(is_used.shape, int)
            integers["page_table"][is_used] = pages[: is_used.sum()]
        return integers

    def _pool_pages(self) -> int:
        used = np.ceil(self.lengths() / self.page_size).sum()
        return math.ceil(used / _PIECES) * _PIECES

    @functools.cached_property
    def pairs(self) -> float:
        """The pairs of query and key that a head sees."""
        if self.mask:
            return self.mask.pairs(self.mask_shape)
        if self.lists:
            return self.batch * self.lists.pairs(self.queries, self.causal)
        if self.cross_queries:
            return self.batch * self.cross_queries * self.tokens
        left, right = self.window or (self.tokens, self.tokens)
        if self.causal or self.layout == "cache":
            right = 0
        total = 0
        sequences = zip(self.query_lengths(), self.lengths(), strict=True)
        for (queries, keys), count in collections.Counter(sequences).items():
            positions = np.arange(keys - queries, keys)
            first, last = (positions - left).clip(min=0), (positions + right).clip(max=keys - 1)
            total += count * (last - first + 1).sum()
        return float(total)

    def flops(self, training: bool) -> float:
        size, v_size = self.sizes
        per_pair = 4 * size + 3 * v_size if training else size + v_size
        return 2 * self.pairs * self.heads[0] * per_pair

    def cache_bytes(self) -> int:
        """Of the keys and values that some query sees."""
        reach = self.window[0] + self.query_lengths() if self.window else self.tokens
        keys = int(np.minimum(self.lengths(), reach).sum())
        features = self.sizes[0] if self.shares_pool else sum(self.sizes)
        return keys * self.heads[1] * features * jnp.dtype(self.dtype).itemsize

    def describe(self) -> dict[str, str]:
        """The row's cells in the manual's tables."""
        heads, sizes = ("/".join(map(str, dict.fromkeys(x))) for x in (self.heads, self.sizes))
        lengths, dtype = self.lengths(), jnp.dtype(self.dtype).name
        span = " to ".join(f"{n:,}" for n in dict.fromkeys((lengths.min(), lengths.max())))
        options = {
            "causal": self.causal,
            f"{len(lengths)} documents of {span}": self.layout == "packed",
            f"{span} keys": self.layout in ("padded", "cache") or self.cross_queries,
            f"{self.query_lengths().sum():,} live queries": isinstance(self.new_tokens, tuple),
            "flat": self.is_flat,
            f"pages of {self.page_size}": self.page_size,
            "one pool" if self.page_size else "one array": self.shares_pool,
            f"window {self.window}": self.window,
            f"soft cap {self.soft_cap or 0:g}": self.soft_cap,
            "bias": self.bias,
            "sinks": self.sinks,
            f"dropout {self.dropout}": self.dropout,
            "reproducible": self.reproducible,
            self.mask.description if self.mask else "": self.mask,
            "as mask_mod": self.is_mask_mod,
            self.score.description if self.score else " ": self.score,
            self.lists.description if self.lists else "  ": self.lists,
            f"quantization {self.quantization}": self.quantization,
            dtype: dtype != "bfloat16",
        }
        return {
            "shape": f"{self.batch} x {self.queries:,}, {heads}, {sizes}",
            "options": ", ".join(text for text, applies in options.items() if applies),
        }


def without_padding(x: jax.Array, lengths: jax.Array) -> jax.Array:
    is_live = jnp.arange(x.shape[1])[None] < lengths[:, None]
    return jnp.where(is_live[..., None, None], x, jnp.zeros((), x.dtype))


def _normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    key, size = jax.random.key(seed), math.prod(shape)
    if size < 1 << 27 or size % _PIECES:
        return jax.random.normal(key, shape).astype(dtype)
    # In pieces, since the random bits of a whole cache would take gigabytes more.
    return jax.lax.map(
        lambda key: jax.random.normal(key, (size // _PIECES,)).astype(dtype),
        jax.random.split(key, _PIECES),
    ).reshape(shape)

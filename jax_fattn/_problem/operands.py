"""The arrays of a problem, and of its gradients."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._problem.mods.mod import Mod

# A query is masked if its bias is below this for every key that it sees. The native code has the
# same constant.
MASKING_BIAS = -1e6

FP8_DTYPES = (jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2))

FAR = 2**29  # A side of a traced window that hides nothing. The native code has the same constant.

SHAREABLE = (
    *("bias", "mask", "mask_bits", "key_ranges", "block_mask", "window", "slopes", "scales"),
    *("score_mod", "mask_mod"),
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unstructured:
    """Says of a constant mask that it was read, and is neither a band nor blocks."""


class Operands(NamedTuple):
    """The arrays of a call. Only those in `SHAREABLE` have dimensions of size 1 that broadcast."""

    query: Array  # [*B, T, N, D]
    key: Array  # [*B, S, K, D], or a pool [pages, page_size, K, D]
    value: Array  # [*B, S, K, Dv], or a pool
    bias: Array | None = None  # [*B, N, T, S]
    mask: Array | None = None  # bool [*B, N, T, S]
    q_lengths: Array | None = None  # int32 [*B], not yet clamped
    kv_lengths: Array | None = None  # int32 [*B], not yet clamped
    segment_ids: Array | None = None  # int32 [*B, T]
    # int32 [*B, sequences, 4]: first query, queries, first key, keys. Ascending and disjoint.
    # They never stand beside a bias, a mask, lengths or ids.
    # Beside pages, each has keys of its own from 0 on, and an entry in what is [sequences, ...].
    spans: Array | None = None
    seeds: Array | None = None  # uint32 [*B, N, 2]
    descale: Array | None = None  # float32 [*B, 3], equal along all but the mapped dimensions
    page_table: Array | None = None  # int32 [sequences, pages_per_sequence], not yet clamped
    mask_form: Unstructured | None = None
    sinks: Array | None = None  # [*B, N]. Only for a forward, whose residual does not count them.
    # It replaces `mask`: uint16 [*B, N, T / 16, S], with a bit for each query. S is padded to 8.
    mask_bits: Array | None = None
    key_ranges: Array | None = None  # int32 [*B, 1, T, 2 ranges]: start, end, ... in [0, S]
    block_mask: Array | None = None  # bool [*B, N, T / rows, S / columns]
    kv_segment_ids: Array | None = None  # int32 [*B, S]. If absent, the keys' are `segment_ids`.
    # int32 [*B, 1, 1, 2]: left and right within FAR, aligned top left, beside the options' band.
    window: Array | None = None  # Beside pages, [sequences, 1, 1, 2].
    # float32 [*sequences, N, 2]: those of an FP8 key and value under a 16-bit query.
    cache_factors: Array | None = None
    new_token_mask: Array | None = None  # bool [sequences, t, t]. It leaves later tokens free.
    slopes: Array | None = None  # float32 [*B, N, 1, 1], for ALiBi. Beside pages, as the window.
    # float32 [*B, 1, 1, 1]: the size of a traced scale, whose sign the query has. It multiplies the
    # static one, and is equal along all but the mapped dimensions. Beside pages, as the window.
    scales: Array | None = None
    position_offsets: Array | None = None  # int32 [*B], for ALiBi in rows that were cut from one.
    # int32 [*B, chunks]. A hint: `key_ranges` are those of equal causal chunks that start here.
    chunk_starts: Array | None = None
    score_mod: Mod | None = None
    mask_mod: Mod | None = None  # It never stands beside spans or pages.
    # int32 [*B, T, K or 1, count]: each query's list of keys or blocks, not yet checked.
    key_indices: Array | None = None

    @property
    def batch(self) -> tuple[int, ...]:
        return self.query.shape[:-3]

    @property
    def sequences(self) -> tuple[int, ...]:
        """The dimensions of the sequences that have keys of their own."""
        return self.batch if self.page_table is None else self.page_table.shape[:1]

    @property
    def q_len(self) -> int:
        return self.query.shape[-3]

    @property
    def kv_len(self) -> int:
        pages = 1 if self.page_table is None else self.page_table.shape[-1]
        return pages * self.key.shape[-3]

    @property
    def q_heads(self) -> int:
        return self.query.shape[-2]

    @property
    def kv_heads(self) -> int:
        return self.key.shape[-2]

    @property
    def group(self) -> int:
        """So many query heads share a key/value head."""
        return self.q_heads // self.kv_heads

    @property
    def features(self) -> int:
        """The two head sizes together."""
        return self.query.shape[-1] + self.value.shape[-1]

    @property
    def is_empty(self) -> bool:
        listed = () if self.key_indices is None else self.key_indices.shape
        return 0 in (*self.query.shape, *self.value.shape, *self.sequences, self.kv_len, *listed)

    @property
    def is_static(self) -> bool:
        """Whether no size is symbolic, as those of an export may be."""
        return all(isinstance(n, int) for x in jax.tree.leaves(self) for n in x.shape)

    @property
    def has_lengths(self) -> bool:
        return self.q_lengths is not None or self.kv_lengths is not None

    @property
    def has_compact_mask(self) -> bool:
        """Whether it has a mask that would be far larger as an array of pairs."""
        forms = (self.key_ranges, self.block_mask, self.kv_segment_ids, self.mask_mod)
        return any(x is not None for x in forms)

    @property
    def needs_spelling_out(self) -> bool:
        """Whether it has a form of mask that is not yet an array of pairs."""
        return self.has_compact_mask or self.window is not None

    @property
    def has_any_mask(self) -> bool:
        return self.mask is not None or self.mask_bits is not None or self.has_compact_mask

    @property
    def has_mask_or_window(self) -> bool:
        return self.has_any_mask or self.window is not None

    @property
    def changes_weights(self) -> bool:
        """Whether an array changes single logits or weights."""
        changes = (self.bias, self.slopes, self.scales, self.seeds, self.score_mod)
        return any(x is not None for x in changes)

    @property
    def has_wide_key_bias(self) -> bool:
        """It may be a cumulative sum, whose gradient adds up the errors of all the rows' deltas."""
        return self.bias is not None and self.bias.shape[-2] == 1 and self.bias.itemsize > 2

    @property
    def key_ids(self) -> Array | None:
        return self.segment_ids if self.kv_segment_ids is None else self.kv_segment_ids

    def with_mods(self, change: Callable[[Mod], Mod]) -> "Operands":
        return self._replace(
            score_mod=self.score_mod and change(self.score_mod),
            mask_mod=self.mask_mod and change(self.mask_mod),
        )

    def shareable(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SHAREABLE}


class Remainders(NamedTuple):
    """What rounding took from a forward's results. They mean nothing where a query sees no key."""

    out: Array | None  # int8 [*B, T, N, Dv]: the next eight bits. None unless the output has 16.
    # [*B, N, T]. With it, the output is a mean by the weights as they were rounded.
    factor: Array
    residual: Array  # [*B, N, T]


class Results(NamedTuple):
    """A forward's results. Those that were not asked for are None."""

    out: Array  # [*B, T, N, Dv]
    residual: Array | None = None  # [*B, N, T]
    max_logits: Array | None = None  # [*B, N, T]
    remainders: Remainders | None = None
    key_weights: Array | None = None  # [*B, T, K, count], even where the heads share a list.


class Cotangents(NamedTuple):
    """What the backward needs beside the operands."""

    out: Array  # [*B, T, N, Dv]
    residual: Array  # [*B, N, T]; -inf where a query sees no key
    dout: Array
    dresidual: Array | None = None
    remainders: Remainders | None = None
    sink_weights: Array | None = None  # [*B, N, T]: the share that a sink takes from each query.


class Gradients(NamedTuple):
    query: Array
    key: Array
    value: Array
    bias: Array | None = None
    slopes: Array | None = None
    sinks: Array | None = None  # [*B, N, T]: each query's term, if there are sink weights.
    score_mod: Mod | None = None  # It has None for each term that is not trained.


def accumulator_dtype(dtype: Any) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def sum_to_shape(x: Array, shape: tuple[int, ...]) -> Array:
    """The transpose of broadcasting from `shape`, which has the same rank."""
    axes = tuple(axis for axis, size in enumerate(shape) if size != x.shape[axis])
    if not axes:
        return x
    return x.sum(axes, keepdims=True, dtype=accumulator_dtype(x.dtype))


def resize(x: Array, axis: int, size: int) -> Array:
    """Pads the end of an axis with zeros, or cuts it."""
    if x.shape[axis] == size:
        return x
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis], 0)
    return lax.pad(x, jnp.zeros((), x.dtype), widths)

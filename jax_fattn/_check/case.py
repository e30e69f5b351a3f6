"""A problem as data, and its comparison with the float64 reference."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fattn._api.attention import attention
from jax_fattn._api.ragged import ragged_attention
from jax_fattn._check.functions import Functions, on_all_pairs
from jax_fattn._check.key_lists import KeyLists
from jax_fattn._check.reference import Reference
from jax_fattn._engines.plan import Implementation

Arrays = dict[str, Any]
Step = Callable[[Arrays], Arrays]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    batch: tuple[int, ...] = (2,)
    lengths: tuple[int, int] = (128, 128)  # T and S
    heads: tuple[int, int] = (2, 2)  # N and K
    sizes: tuple[int, int] = (64, 64)  # D and Dv
    dtype: Any = jnp.bfloat16
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    bottom_right: bool = False
    scale: float | None = None
    traces_scale: bool = False
    cap: float | None = None
    q_lengths: Any = None
    kv_lengths: Any = None
    bias: tuple[int, ...] | None = None  # A shape.
    bias_dtype: Any = None
    mask: Any = None  # A shape, for random values, or an array.
    ids: Any = None
    kv_ids: Any = None
    key_ranges: Any = None
    blocks: Any = None  # A shape, for random values, or an array.
    block_size: tuple[int, int] = (128, 128)
    traces_window: bool = False
    max_segments: int | None = None
    ragged: Any = None  # The query lengths and key lengths of `ragged_attention`.
    sinks: bool = False
    alibi: tuple[int, ...] | None = None  # The shape of its slopes.
    trains_alibi: bool = False
    functions: Functions | None = None
    lists: KeyLists | None = None
    shares_value: bool = False  # The value is the start of the key.
    dropout: float = 0.0
    residual: bool = False  # Whether the residual gets a cotangent too.
    reproducible: bool = False
    max_logits: bool = False
    has_tf32: bool = False  # Its float32 products may be rounded so.
    # Both are of the naive attention that it is compared with.
    has_wide_logits: bool = False
    has_rounded_delta: bool = False
    edit: Any = None  # Changes the dictionary of random inputs in place.

    def __str__(self) -> str:
        return self.name

    def describe(self) -> str:
        """Its name, and whatever differs from the defaults."""

        def brief(x: Any) -> str:
            is_dtype = isinstance(x, type)
            return jnp.dtype(x).name if is_dtype else str(x) if len(str(x)) < 60 else "given"

        values = {f.name: (getattr(self, f.name), f.default) for f in dataclasses.fields(self)[1:]}
        changed = (f"{n}={brief(x)}" for n, (x, usual) in values.items() if str(x) != str(usual))
        return " ".join(f"{self.name}: {', '.join(changed)}".split())

    def inputs(self) -> tuple[Arrays, Arrays, Any]:
        """Arrays with gradients, other arrays, and the cotangents."""
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        (q_len, kv_len), (q_heads, kv_heads), (size, v_size) = self.lengths, self.heads, self.sizes
        arrays: Arrays = {
            "query": rng.normal(size=(*self.batch, q_len, q_heads, size)),
            "key": rng.normal(size=(*self.batch, kv_len, kv_heads, size)),
            "value": rng.normal(size=(*self.batch, kv_len, kv_heads, v_size)),
            "dout": rng.normal(size=(*self.batch, q_len, q_heads, v_size)),
        }
        if self.bias is not None:
            arrays["bias"] = rng.normal(size=self.bias)
        if self.sinks:
            arrays["sinks"] = 2 + rng.normal(size=q_heads)
        if self.edit:
            self.edit(arrays)
        if self.shares_value:
            del arrays["value"]
        dtypes = {"bias": self.bias_dtype or self.dtype, "sinks": np.float32}
        arrays = {name: x.astype(dtypes.get(name, self.dtype)) for name, x in arrays.items()}
        dout = arrays.pop("dout")
        dresidual = rng.normal(size=dout.shape[:-1]).astype(np.float32) if self.residual else None

        given = {
            "query_seq_lengths": self.q_lengths,
            "key_value_seq_lengths": self.kv_lengths,
            "segment_ids": self.ids,
            "kv_segment_ids": self.kv_ids,
        }
        if self.ragged:
            given["cu_seqlens_q"], given["cu_seqlens_kv"] = (
                np.cumsum([0, *n]) for n in self.ragged
            )
        data: Arrays = {name: np.asarray(x, np.int32) for name, x in given.items() if x is not None}
        for name, x, share in (("mask", self.mask, 0.7), ("block_mask", self.blocks, 0.4)):
            if x is not None:
                data[name] = rng.random(x) < share if isinstance(x, tuple) else x
        if self.key_ranges is not None:
            data["key_ranges"] = jax.tree.map(np.int32, self.key_ranges)
        if self.traces_window:
            data["local_window_size"] = jax.tree.map(np.int32, self.window)
        if self.alibi is not None:
            slopes = np.exp2(-8 * rng.random(self.alibi, np.float32))
            (arrays if self.trains_alibi else data)["alibi_slopes"] = slopes
        if self.functions:
            rows = len(self.ragged[0]) if self.ragged else math.prod(self.batch)
            arrays |= self.functions.tables(rng, {"B": rows, "N": q_heads, "T": q_len, "S": kv_len})
        if self.lists:
            data["key_indices"] = self.lists.draw(rng, (*self.batch, q_len), kv_heads, kv_len)
        if self.traces_scale:
            data["scale"] = np.float32(self.scale or size**-0.5)
        if self.dropout:
            data["dropout_rng"] = np.array([0, 7], np.uint32)
        return arrays, data, (dout, dresidual)

    @property
    def score(self) -> Arrays:
        return {"logits_soft_cap": self.cap}

    def _apart(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        """The call's own arrays, and the functions' tables."""
        names = self.functions.shapes if self.functions else ()
        return {n: x for n, x in arrays.items() if n not in names}, {n: arrays[n] for n in names}

    def attend(self, arrays: Arrays, data: Arrays, implementation: Implementation) -> Any:
        options: Arrays = {"max_segments": self.max_segments} if self.max_segments else {}
        options |= {} if self.blocks is None else {"block_size": self.block_size}
        options |= {} if self.traces_window else {"local_window_size": self.window}
        options |= {} if self.traces_scale else {"scale": self.scale}
        arrays, tables = self._apart(arrays)
        options |= self.functions.arguments(tables) if self.functions else {}
        options |= self.lists.arguments() if self.lists else {}
        options |= {"value": None, "value_head_size": self.sizes[1]} if self.shares_value else {}
        function: Any = ragged_attention if self.ragged else attention
        return function(
            **data | arrays,
            **options | self.score,
            is_causal=self.causal,
            causal_alignment="bottom_right" if self.bottom_right else "top_left",
            dropout_rate=self.dropout,
            reproducible=self.reproducible,
            implementation=implementation,
            return_residual=True,
            return_max_logits=self.max_logits,
        )

    def results(self, arrays: Arrays, data: Arrays, implementation: Implementation) -> Arrays:
        """The forward's results, by the reference's names."""
        names = ("out", "residual", *["max_logits"] * self.max_logits, "key_weights")
        return dict(zip(names, self.attend(arrays, data, implementation), strict=False))

    def train(
        self, arrays: Arrays, data: Arrays, cotangents: Any, implementation: Implementation
    ) -> Arrays:
        """The output, the residual and every gradient, by the reference's names."""
        dout, dresidual = cotangents

        def forward(arrays: Arrays) -> Any:
            results = self.results(arrays, data, implementation)
            return (results["out"], results["residual"] if self.residual else None), results

        _, pullback, results = jax.vjp(forward, arrays, has_aux=True)
        (grads,) = pullback((dout, dresidual))
        return results | {f"d{name}": x for name, x in grads.items()}

    def _ahead(self, q_len: Any, kv_len: Any) -> np.ndarray:
        position = np.arange(q_len)[:, None] + (kv_len - q_len if self.bottom_right else 0)
        return np.arange(kv_len) - position

    def _band(self, q_len: Any, kv_len: Any) -> np.ndarray:
        ahead = self._ahead(q_len, kv_len)
        left, right = (np.inf if side is None else side for side in self.window or (None, None))
        return (ahead >= -left) & (ahead <= right) & (ahead <= (0 if self.causal else np.inf))

    def _by_sequence(self, data: Arrays, of_lengths: Callable[..., Any], dtype: Any) -> np.ndarray:
        """[*B, 1, T, S], with zeros outside the sequences."""
        q_len, kv_len = self.lengths
        pairs = np.zeros((*self.batch, 1, q_len, kv_len), dtype)
        if self.ragged:
            starts = zip(data["cu_seqlens_q"], data["cu_seqlens_kv"], *self.ragged, strict=False)
            for i, j, queries, keys in starts:
                pairs[0, i : i + queries, j : j + keys] = of_lengths(queries, keys)
            return pairs
        lengths = [
            np.broadcast_to(np.clip(size if given is None else given, 0, size), self.batch)
            for given, size in ((self.q_lengths, q_len), (self.kv_lengths, kv_len))
        ]
        for row in np.ndindex(self.batch):
            queries, keys = lengths[0][row], lengths[1][row]
            pairs[row][0, :queries, :keys] = of_lengths(queries, keys)
        return pairs

    def alibi_terms(self, data: Arrays) -> Any:
        if self.alibi is None:
            return 0.0
        return -data["alibi_slopes"][..., None, None] * abs(
            self._by_sequence(data, self._ahead, int)
        )

    def _indices(self, data: Arrays) -> list[np.ndarray]:
        """The batch, the head, the query and the key of each pair."""
        key = self._by_sequence(data, lambda _, keys: np.arange(keys), np.int32)
        batch = np.arange(math.prod(self.batch), dtype=np.int32).reshape(*self.batch, 1, 1, 1)
        if self.ragged:
            ends = data["cu_seqlens_q"][1:-1]
            batch = np.searchsorted(ends, np.arange(self.lengths[0]), "right").astype(np.int32)[
                :, None
            ]
        head = np.arange(self.heads[0], dtype=np.int32)[:, None, None]
        return [batch, head, key - self._by_sequence(data, self._ahead, np.int32), key]

    def visible(self, data: Arrays) -> np.ndarray:
        (q_len, kv_len), visible = self.lengths, self._by_sequence(data, self._band, bool)
        if "segment_ids" in data:
            ids = data["segment_ids"]
            key_ids = data["kv_segment_ids" if "kv_segment_ids" in data else "segment_ids"]
            ids, key_ids = ids[..., None, :, None], key_ids[..., None, None, :]
            visible = visible & (ids == key_ids) & (ids >= 0)
        if self.key_ranges is not None:
            key, in_any = np.arange(kv_len), np.zeros_like(visible)
            for pair in self.key_ranges:
                start, end = (
                    np.broadcast_to(x, (*self.batch, q_len))[..., None, :, None] for x in pair
                )
                in_any |= (start <= key) & (key < end)
            visible = visible & in_any
        if (blocks := data.get("block_mask")) is not None:
            for axis, length, size in zip((-2, -1), self.lengths, self.block_size, strict=True):
                blocks = blocks.take(np.arange(length) // size, axis, mode="clip")
            visible = visible & blocks
        return visible & data.get("mask", True)

    def _dropout_mask(self, step: Step, arrays: Arrays) -> np.ndarray:
        """Read from the outputs: with equal logits and one-hot values, they are the weights."""
        kv_len, v_size = self.lengths[1], self.sizes[1]
        flat = {name: np.zeros_like(x) for name, x in arrays.items()}
        if self.alibi is not None:  # It takes the place of the one among the data.
            flat["alibi_slopes"] = np.zeros(self.alibi, np.float32)
        columns = []
        for first in range(0, kv_len, v_size):
            one_hot = np.eye(kv_len, v_size, -first, self.dtype)[:, None]
            flat["value"] = np.broadcast_to(one_hot, arrays["value"].shape)
            columns.append(np.asarray(step(flat)["out"]).swapaxes(-3, -2) != 0)
        return np.concatenate(columns, -1)[..., :kv_len]

    def reference(self, step: Step, arrays: Arrays, data: Arrays, cotangents: Any) -> Reference:
        """`step(arrays)` gives what `train` does, and so tells dropout's mask."""
        keep = self._dropout_mask(step, arrays) / (1 - self.dropout) if self.dropout else 1.0
        (arrays, tables), visible, score_mod = self._apart(arrays), self.visible(data), None
        if self.functions and self.functions.mask:
            visible = visible & np.asarray(
                on_all_pairs(self.functions.mask, tables, *self._indices(data))
            )
        if self.functions and (score := self.functions.score):

            def score_mod(tables: Arrays, logits: Any) -> Any:
                return on_all_pairs(score, tables, logits, *self._indices(data))

        if self.shares_value:
            arrays |= {"value": arrays["key"][..., : self.sizes[1]], "shares_value": True}
        if self.lists:
            indices = data["key_indices"]
            arrays["counts"] = self.lists.counts(indices, self.heads[0], self.lengths[1])
            arrays["key_weights"] = functools.partial(self.lists.weights_of, indices)
            visible = visible & (arrays["counts"] > 0)
        return Reference(
            **arrays,
            score_mod=score_mod,
            tables=tables,
            dout=cotangents[0],
            dresidual=cotangents[1],
            visible=visible,
            keep=keep,
            alibi=self.alibi_terms(data | arrays),
            has_wide_logits=self.has_wide_logits,
            has_rounded_delta=self.has_rounded_delta,
            has_tf32=self.has_tf32,
            scale=self.scale,
            soft_cap=self.cap,
        )

    def mismatches(self, step: Step, arrays: Arrays, data: Arrays, cotangents: Any) -> list[str]:
        results, reference = step(arrays), self.reference(step, arrays, data, cotangents)
        if self.dropout:
            seen = reference.keep[np.broadcast_to(reference.visible, reference.keep.shape)] > 0
            if abs(seen.sum() - seen.size * (1 - self.dropout)) > 3 * seen.size**0.5:
                return [f"dropout kept {seen.mean():.1%} of the weights"]
        dtypes = dict.fromkeys(("residual", "max_logits", "key_weights"), np.float32)
        dtypes["out"] = self.dtype
        wrong = [name for name, x in results.items() if x.dtype != dtypes.get(name, x.dtype)]
        return reference.mismatches(results, self.dtype) + [
            f"{x} has the wrong dtype" for x in wrong
        ]

    def check_on(self, device: Any, implementation: Implementation) -> list[str]:
        arrays, data, cotangents = self.inputs()
        train = jax.jit(functools.partial(self.train, implementation=implementation))

        def step(arrays: Arrays) -> Arrays:
            return train(*jax.device_put((arrays, data, cotangents), device))

        return self.mismatches(step, arrays, data, cotangents)


def packing(*rows: Sequence[int], tokens: int) -> np.ndarray:
    """Segment ids from each row's segment lengths, with a padded tail."""
    ids = np.full((len(rows), tokens), -1, np.int32)
    for row, lengths in zip(ids, rows, strict=True):
        row[: sum(lengths)] = np.repeat(np.arange(len(lengths)), lengths)
    return ids

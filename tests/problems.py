"""A test problem as data, and its check against the float64 reference."""

import dataclasses
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fattn
from jax_fattn._problem.reference import Reference


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    batch: tuple = (2,)
    lengths: tuple = (128, 128)  # T and S
    heads: tuple = (2, 2)  # N and K
    sizes: tuple = (64, 64)  # D and Dv
    dtype: Any = jnp.bfloat16
    causal: bool = False
    window: tuple | None = None
    bottom_right: bool = False
    scale: float | None = None
    cap: float | None = None
    q_lengths: Any = None
    kv_lengths: Any = None
    bias: tuple | None = None  # A shape.
    bias_dtype: Any = None
    mask: Any = None  # A shape, for random values, or an array.
    ids: Any = None
    max_segments: int | None = None
    ragged: tuple | None = None  # The query lengths and key lengths of `ragged_attention`.
    sinks: bool = False
    dropout: float = 0.0
    residual: bool = False  # Whether the residual gets a cotangent too.
    reproducible: bool = False
    edit: Any = None  # Changes the dictionary of random inputs in place.
    kernel: str = ""  # Words that cuDNN's plans must hold, or must lack if they begin with "-".
    forward_kernel: str = ""  # Words that one of the forward's plans must hold.

    def __str__(self):
        return self.name

    @property
    def features(self):
        """Those that some route lacks."""
        used = {
            "bias": self.bias is not None,
            "mask": self.mask is not None,
            "cap": self.cap,
            "dropout": self.dropout,
            "reproducible": self.reproducible,
            "wide heads": max(self.sizes) > 128,
        }
        return {name for name, is_used in used.items() if is_used}

    def inputs(self):
        """Arrays with gradients, other arrays, and the cotangents."""
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        (q_len, kv_len), (q_heads, kv_heads), (size, v_size) = self.lengths, self.heads, self.sizes
        arrays = {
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
        dtypes = {"bias": self.bias_dtype or self.dtype, "sinks": np.float32}
        arrays = {name: x.astype(dtypes.get(name, self.dtype)) for name, x in arrays.items()}
        dout = arrays.pop("dout")
        dresidual = rng.normal(size=dout.shape[:-1]).astype(np.float32) if self.residual else None

        given = {
            "query_seq_lengths": self.q_lengths,
            "key_value_seq_lengths": self.kv_lengths,
            "segment_ids": self.ids,
        }
        if self.ragged:
            given["cu_seqlens_q"], given["cu_seqlens_kv"] = (
                np.cumsum([0, *n]) for n in self.ragged
            )
        data = {name: np.asarray(x, np.int32) for name, x in given.items() if x is not None}
        if self.mask is not None:
            data["mask"] = (
                rng.random(self.mask) < 0.7 if isinstance(self.mask, tuple) else self.mask
            )
        if self.dropout:
            data["dropout_rng"] = np.array([0, 7], np.uint32)
        return arrays, data, (dout, dresidual)

    def attend(self, arrays, data, implementation):
        options = {"max_segments": self.max_segments} if self.max_segments else {}
        return (jax_fattn.ragged_attention if self.ragged else jax_fattn.attention)(
            **arrays,
            **data,
            **options,
            scale=self.scale,
            is_causal=self.causal,
            local_window_size=self.window,
            causal_alignment="bottom_right" if self.bottom_right else "top_left",
            logits_soft_cap=self.cap,
            dropout_rate=self.dropout,
            reproducible=self.reproducible,
            implementation=implementation,
            return_residual=True,
        )

    def train(self, arrays, data, cotangents, implementation):
        """The output, the residual and every gradient, by the reference's names."""
        dout, dresidual = cotangents

        def forward(arrays):
            out, residual = self.attend(arrays, data, implementation)
            return (out, residual if self.residual else None), residual

        (out, _), pullback, residual = jax.vjp(forward, arrays, has_aux=True)
        (grads,) = pullback((dout, dresidual))
        return {"out": out, "residual": residual, **{f"d{name}": x for name, x in grads.items()}}

    def _band(self, q_len, kv_len):
        position = np.arange(q_len)[:, None] + (kv_len - q_len if self.bottom_right else 0)
        ahead = np.arange(kv_len) - position
        left, right = (np.inf if side is None else side for side in self.window or (None, None))
        return (ahead >= -left) & (ahead <= right) & (ahead <= (0 if self.causal else np.inf))

    def visible(self, data):
        q_len, kv_len = self.lengths
        visible = np.zeros((*self.batch, 1, q_len, kv_len), bool)
        if self.ragged:
            starts = zip(data["cu_seqlens_q"], data["cu_seqlens_kv"], *self.ragged, strict=False)
            for i, j, queries, keys in starts:
                visible[0, i : i + queries, j : j + keys] = self._band(queries, keys)
            return visible
        lengths = [
            np.broadcast_to(np.clip(size if given is None else given, 0, size), self.batch)
            for given, size in ((self.q_lengths, q_len), (self.kv_lengths, kv_len))
        ]
        for row in np.ndindex(self.batch):
            queries, keys = lengths[0][row], lengths[1][row]
            visible[row][0, :queries, :keys] = self._band(queries, keys)
        if (ids := data.get("segment_ids")) is not None:
            ids = ids[..., None, :, None]
            visible = visible & (ids == ids.mT) & (ids >= 0)
        return visible & data.get("mask", True)

    def _dropout_mask(self, step, arrays):
        """Read from the outputs: with equal logits and one-hot values, they are the weights."""
        kv_len, v_size = self.lengths[1], self.sizes[1]
        flat = {name: np.zeros_like(x) for name, x in arrays.items()}
        columns = []
        for first in range(0, kv_len, v_size):
            one_hot = np.eye(kv_len, v_size, -first, self.dtype)[:, None]
            flat["value"] = np.broadcast_to(one_hot, arrays["value"].shape)
            columns.append(np.asarray(step(flat)["out"]).swapaxes(-3, -2) != 0)
        return np.concatenate(columns, -1)[..., :kv_len]

    def compare(self, step, arrays, data, cotangents):
        """`step(arrays)` gives what `train` does."""
        visible, keep = self.visible(data), 1.0
        results = step(arrays)
        if self.dropout:
            kept = self._dropout_mask(step, arrays)
            seen = kept[np.broadcast_to(visible, kept.shape)]
            assert abs(seen.sum() - seen.size * (1 - self.dropout)) <= 3 * seen.size**0.5
            keep = kept / (1 - self.dropout)
        reference = Reference(
            **arrays,
            dout=cotangents[0],
            dresidual=cotangents[1],
            visible=visible,
            keep=keep,
            scale=self.scale,
            soft_cap=self.cap,
        )
        assert reference.mismatches(results, self.dtype) == []
        assert results["out"].dtype == self.dtype
        assert results.get("residual", np.float32(0)).dtype == np.float32

    def check(self, route, is_default=False):
        route.forget_calls()
        arrays, data, cotangents = self.inputs()
        train = jax.jit(lambda *x: self.train(*x), static_argnums=3)

        def step(arrays):
            inputs = jax.block_until_ready(jax.device_put((arrays, data, cotangents)))
            route.poison()
            return train(*inputs, None if is_default else route.implementation)

        self.compare(step, arrays, data, cotangents)
        route.assert_ran("forward", "backward")
        self.assert_kernels(route)

    def assert_kernels(self, route):
        if route.is_fused:
            plans = [plan.split() for plan in route.cudnn_plans()]
            if any("ragged" in plan for plan in plans):  # Such a call also plans its dense twin.
                plans = [plan for plan in plans if "segment_ids" not in plan]
            for word in self.kernel.split():
                wanted = not word.startswith("-")
                assert all(
                    any(w.startswith(word.lstrip("-")) for w in p) == wanted for p in plans
                ), plans
            forwards = [set(plan) for plan in plans if "forward" in plan]
            assert any(plan >= set(self.forward_kernel.split()) for plan in forwards), plans


def packing(*rows, tokens):
    """Segment ids from each row's segment lengths, with a padded tail."""
    ids = np.full((len(rows), tokens), -1, np.int32)
    for row, lengths in zip(ids, rows, strict=True):
        row[: sum(lengths)] = np.repeat(np.arange(len(lengths)), lengths)
    return ids

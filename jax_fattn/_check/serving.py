"""The problems that have no backward: decoding, paged caches and FP8."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fattn._api.attention import attention
from jax_fattn._api.paged import paged_attention
from jax_fattn._check.case import Arrays, Case, Step
from jax_fattn._check.reference import Reference
from jax_fattn._engines.plan import Implementation
from jax_fattn._problem import FP8_DTYPES

DESCALE = (0.5, 2.0, 4.0)


@dataclasses.dataclass(frozen=True)
class ServingCase(Case):
    """A forward with no residual, which takes other kernels than a training step's."""

    page_size: int | None = None
    # These three are for pages.
    stored: Any = None  # The pool has this kind of FP8.
    shares_pool: bool = False
    has_tree: bool = False  # Of the new tokens, each sees only itself and the first.

    def inputs(self) -> tuple[Arrays, Arrays, Any]:
        arrays, data, cotangents = super().inputs()
        if self.stored:
            arrays |= {
                x: arrays[x].astype(self.stored).astype(self.dtype) for x in ("key", "value")
            }
        if self.shares_pool:
            arrays["value"] = arrays["key"][..., : self.sizes[1]]
        if self.page_size:
            lengths = data["key_value_seq_lengths"]
            pages = into_pages(arrays["key"], arrays["value"], lengths, self.page_size)
            data |= dict(zip(("key_pages", "value_pages", "page_table"), pages, strict=True))
        return arrays, data, cotangents

    def train(
        self, arrays: Arrays, data: Arrays, cotangents: Any, implementation: Implementation
    ) -> Arrays:
        options: Arrays = {
            "is_causal": self.causal,
            "local_window_size": self.window,
            **self.score,
            "sinks": arrays.get("sinks"),
            "implementation": implementation,
        }
        if self.page_size:
            options |= {
                x: data[x].astype(self.stored or self.dtype) for x in ("key_pages", "value_pages")
            }
            if self.shares_pool:
                options |= {"value_pages": None, "value_head_size": self.sizes[1]}
            if self.has_tree:
                options["new_token_mask"] = self._tree()
            return {"out": paged_attention(arrays["query"], **data | options)}
        options["causal_alignment"] = "bottom_right" if self.bottom_right else "top_left"
        options["descale"] = DESCALE if self._is_fp8 else None
        return {"out": attention(**arrays | data | options)}

    def visible(self, data: Arrays) -> Any:
        visible = super().visible(data)
        if not self.has_tree:
            return visible
        queries, keys = self.lengths
        new = np.arange(keys) - (data["key_value_seq_lengths"] - queries)[:, None]
        return visible & (self._tree()[:, new.clip(0, queries - 1)].swapaxes(0, 1))[:, None]

    def _tree(self) -> np.ndarray:
        token = np.arange(self.lengths[0])
        return (token[:, None] == token) | (token == 0)

    def mismatches(self, step: Step, arrays: Arrays, data: Arrays, cotangents: Any) -> list[str]:
        if not self._is_fp8:
            return super().mismatches(step, arrays, data, cotangents)
        share = self.fp8_share(step(arrays)["out"], arrays, data)
        return [] if share < 1 else [f"out is off by {share:.2f} times what is allowed"]

    def fp8_share(self, out: Any, arrays: Arrays, data: Arrays) -> float:
        """The error, as a share of what is allowed."""
        # Rounding the exact output alone costs a fifth of a step, and the weights are rounded too.
        return fp8_error(out, **arrays, visible=self.visible(data)) / 0.4

    @property
    def _is_fp8(self) -> bool:
        return jnp.dtype(self.dtype) in FP8_DTYPES


def into_pages(key: Any, value: Any, lengths: Any, page_size: int) -> tuple[np.ndarray, ...]:
    """A shuffled pool whose spare pages hold NaN, and a table whose spare entries are wild."""
    batch, width = len(key), key.shape[1] // page_size
    table = np.random.default_rng(0).permutation(batch * width + 5)[5:].reshape(batch, width)
    is_used = np.arange(width) * page_size < lengths[:, None]
    pools = [
        np.full((table.size + 5, page_size, *x.shape[2:]), np.nan, x.dtype) for x in (key, value)
    ]
    for pool, x in zip(pools, (key, value), strict=True):
        pool[table[is_used]] = x.reshape(batch, width, page_size, *x.shape[2:])[is_used]
    return *pools, np.where(is_used, table, np.resize([-1, 2**31 - 1], table.shape))


def fp8_error(out: Any, query: Any, key: Any, value: Any, **options: Any) -> float:
    """The error's norm, relative to float64 on the same stored values, in steps of the dtype."""
    real = [
        x.astype(np.float64) * factor
        for x, factor in zip((query, key, value), DESCALE, strict=True)
    ]
    exact = Reference(real[0], real[1], real[2], np.zeros(out.shape), **options).compute(
        with_gradients=False
    )["out"]
    error = np.linalg.norm(np.asarray(out).astype(np.float64) - exact) / np.linalg.norm(exact)
    return float(error) / float(jnp.finfo(out.dtype).eps)

"""A call of a few queries, in which the heads of a group become the queries of one head.

Each head would else have a tile of its own, nearly empty, for every tile of keys.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._engines.native.request import NativeRequest, with_band_in_mask
from jax_fattn._engines.plan import Answer, Refusal
from jax_fattn._problem import Gradients, Results, accumulator_dtype
from jax_fattn._problem.mask_forms import spelled_out
from jax_fattn._problem.visibility import is_banded

_MOST_QUERIES = 16


def can_pack(request: NativeRequest) -> bool:
    given = request.operands
    # These count the queries' positions, or their heads.
    fixed = (given.spans, given.seeds, given.slopes, given.page_table, given.sinks, given.score_mod)
    if any(x is not None for x in fixed) or not given.is_static:
        return False
    # A band becomes a mask, and a cache may hold NaN where only a band hides it.
    keeps_nan_out = request.is_backward or not is_banded(given, request.options)
    return given.group > 1 and given.q_len <= _MOST_QUERIES and keeps_nan_out


def with_packed_groups(plan: Callable[[NativeRequest], Answer], request: NativeRequest) -> Answer:
    given = request.operands
    if not can_pack(request):
        return plan(request)
    packing = _Packing(given.kv_heads, given.group, given.q_len)
    if isinstance(answer := plan(packing.request(request)), Refusal):
        return plan(request)
    if not request.is_backward:
        return answer.then(packing.results, "the heads of a group share a tile")

    def unpacked(grads: Gradients) -> Gradients:
        def pulled_back(pack: Callable[[Array], Array], grad: Any, like: Any) -> Any:
            if grad is None:
                return None
            wide = accumulator_dtype(like.dtype)
            _, pullback = jax.vjp(pack, jnp.zeros_like(like, wide))
            return pullback(grad.astype(wide))[0].astype(like.dtype)

        assert request.cotangents is not None
        return grads._replace(
            query=pulled_back(packing.vectors, grads.query, given.query),
            bias=pulled_back(packing.pairs, grads.bias, given.bias),
            sinks=pulled_back(packing.scalars, grads.sinks, request.cotangents.residual),
        )

    return answer.then(unpacked, "for gradients, the heads of a group share a tile")


class _Packing:
    """The new queries go token by token, so that the padding stays at their end."""

    def __init__(self, kv_heads: int, group: int, q_len: int):
        self._kv_heads, self._group, self._q_len = kv_heads, group, q_len

    def vectors(self, x: Array) -> Array:
        x = x.reshape(*x.shape[:-2], self._kv_heads, self._group, -1).swapaxes(-3, -2)
        return lax.collapse(x, -4, -2)

    def pairs(self, x: Array) -> Array:
        *batch, heads, lines, keys = x.shape
        if heads == lines == 1:
            return x
        x = x.reshape(*batch, min(heads, self._kv_heads), -1, lines, keys)
        x = jnp.broadcast_to(x, (*x.shape[:-3], self._group, self._q_len, keys))
        return lax.collapse(x.swapaxes(-3, -2), -3, -1)

    def scalars(self, x: Array) -> Array:
        return self.pairs(x[..., None])[..., 0]

    def results(self, packed: Results) -> Results:
        def unpacked(x: Array) -> Array:
            if x.ndim == packed.out.ndim:
                x = x.reshape(*x.shape[:-3], self._q_len, self._group, *x.shape[-2:])
                return lax.collapse(x.swapaxes(-3, -2), -3, -1)
            return lax.collapse(x.reshape(*x.shape[:-1], self._q_len, self._group).mT, -3, -1)

        return jax.tree.map(unpacked, packed)

    def request(self, given: NativeRequest) -> NativeRequest:
        if is_banded(given.operands, given.options):
            given = with_band_in_mask(given)
        with_ids = given.operands._replace(kv_segment_ids=given.operands.key_ids)
        operands, options = spelled_out(with_ids, given.options)
        lengths = operands.q_lengths
        operands = operands._replace(
            query=self.vectors(operands.query),
            q_lengths=None if lengths is None else lengths.clip(0, self._q_len) * self._group,
            **jax.tree.map(self.pairs, {"mask": operands.mask, "bias": operands.bias}),
        )
        rank = operands.query.ndim
        cotangents = jax.tree.map(
            lambda x: self.vectors(x) if x.ndim == rank else self.scalars(x), given.cotangents
        )
        return given.replace(operands=operands, options=options, cotangents=cotangents)

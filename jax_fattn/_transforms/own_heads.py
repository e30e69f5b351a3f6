"""A rank gets all the tokens of some heads, through an all-to-all each way."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._problem import Operands, resize


class _Heads:
    """Pads the heads until they divide among the ranks, and as little as it can.

    Each key/value head has some copies, which share out its group. Ranks take turns at the copies,
    so that a sharding of the heads survives the trip.
    """

    def __init__(self, q_heads: int, kv_heads: int, ranks: int):
        self._kv_heads, self._group, self._ranks = kv_heads, q_heads // kv_heads, ranks

        def on_a_rank(copies: int) -> int:
            return -(-kv_heads * copies // ranks) * -(-self._group // copies)

        self._copies = min(range(1, ranks + 1), key=on_a_rank)
        self._members = -(-self._group // self._copies)  # Of one copy's group.
        self._turns = -(-kv_heads * self._copies // ranks)

    def of_queries(self, x: Array) -> Array:
        """[..., N, .] to [..., turns, ranks, members, .]."""
        x = x.reshape(*x.shape[:-2], self._kv_heads, self._group, x.shape[-1])
        x = resize(x, -2, self._copies * self._members)
        return self._by_rank(x.reshape(*x.shape[:-3], -1, self._members, x.shape[-1]))

    def of_keys(self, x: Array) -> Array:
        return self._by_rank(
            (jnp.repeat(x, self._copies, -2) if self._copies > 1 else x)[..., None, :]
        )

    def as_given(self, x: Array) -> Array:
        """The reverse of `of_queries`."""
        x = resize(lax.collapse(x, -4, -2), -3, self._kv_heads * self._copies)
        x = resize(x.reshape(*x.shape[:-3], self._kv_heads, -1, x.shape[-1]), -2, self._group)
        return lax.collapse(x, -3, -1)

    def of_own(self, x: Array) -> Array:
        """A rank's [..., heads, .] to [..., turns, 1, members, .]."""
        return x.reshape(*x.shape[:-2], self._turns, 1, self._members, x.shape[-1])

    def _by_rank(self, x: Array) -> Array:
        x = resize(x, -3, self._turns * self._ranks)
        return x.reshape(*x.shape[:-3], self._turns, self._ranks, *x.shape[-2:])


def attend_own_heads(
    attend: Callable[[Operands, Array | None], Array],
    operands: Operands,
    sinks: Array | None,
    axis: Any,
) -> Array:
    """`attend` gets the whole sequence. Operands and result are this rank's tokens."""
    heads = _Heads(operands.q_heads, operands.kv_heads, lax.axis_size(axis))
    tokens_axis = len(operands.batch)

    def all_tokens(x: Array) -> Array:
        x = lax.all_to_all(x, axis, tokens_axis + 2, tokens_axis, tiled=True)
        return lax.collapse(x, -4, -1)

    def own(x: Array) -> Array:
        x = lax.dynamic_slice_in_dim(heads.of_queries(x), lax.axis_index(axis), 1, x.ndim - 1)
        return lax.collapse(x, -4, -1)

    def own_term(x: Array) -> Array:
        if x.shape[-3] == 1:
            return x
        return own(lax.collapse(x, -2)).reshape(*x.shape[:-3], -1, *x.shape[-2:])

    if (ids := operands.segment_ids) is not None:
        ids = lax.all_gather(ids, axis, axis=tokens_axis, tiled=True)
    whole = Operands(
        all_tokens(heads.of_queries(operands.query)),
        all_tokens(heads.of_keys(operands.key)),
        all_tokens(heads.of_keys(operands.value)),
        segment_ids=ids,
        scales=operands.scales,
        seeds=None if operands.seeds is None else own(operands.seeds),
        score_mod=jax.tree.map(own_term, operands.score_mod),
        mask_mod=jax.tree.map(own_term, operands.mask_mod),
    )
    out = attend(whole, None if sinks is None else own(sinks[:, None])[:, 0])
    out = lax.all_to_all(heads.of_own(out), axis, tokens_axis, tokens_axis + 2, tiled=True)
    return heads.as_given(out)

"""Attention over all pairs at once, for the small calls on which XLA's own kernels are the fastest.

The backward states the probabilities as the forward does, so XLA computes them only once.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_fattn._engines.native.limits import ROWS, type_limits
from jax_fattn._engines.plan import Finding, Plan, Request
from jax_fattn._engines.xla.block_loop import BlockLoop, merge_heads, tokens_first
from jax_fattn._engines.xla.engine import multiplied_dtype
from jax_fattn._engines.xla.forward import softmax_terms
from jax_fattn._engines.xla.key_store import KeyStore, with_unseen_zeroed
from jax_fattn._problem import Gradients, sum_to_shape
from jax_fattn._problem.mask_forms import index_along
from jax_fattn._problem.remainders import rounded, sum_and_remainder

_WHY = "XLA's own kernels are the fastest for so small a call"
_NOT_WHOLE = Finding("softmax", "it takes no sinks, and no part of a ring's keys.")


def limits(request: Request) -> list[Finding]:
    operands, cotangents = request.operands, request.cotangents
    sinks = operands.sinks if cotangents is None else cotangents.sink_weights
    is_whole = sinks is None and not request.options.has_other_keys
    return [*request.beyond(ROWS), *type_limits(request, "float32"), *[_NOT_WHOLE] * (not is_whole)]


def plan(request: Request) -> Plan:
    run = _backward if request.is_backward else _forward
    return Plan("xla", functools.partial(run, request), (_WHY,))


class _Softmax:
    def __init__(self, request: Request):
        self.loop = loop = BlockLoop(request.operands, request.options)
        self.block = loop.per_query()
        self.keys = KeyStore(loop, self.block, is_widened=False).whole()
        terms = softmax_terms(loop, self.block, self.keys, with_residual=False)
        weights, self.peak, self.total, self.is_dead = terms
        probs = weights / jnp.maximum(self.total, 0.5)
        self.probs = probs if loop.bias is None else jnp.where(self.is_dead, 0, probs)

    def without_padding(self, x: Array) -> Array:
        """Zeroes the vectors of queries that see no key, since past a length they may be NaN."""
        return jnp.where(self.is_dead, 0, x) if self.loop.operands.has_lengths else x


def _forward(request: Request) -> list[Any]:
    """Gives what `forward_with_remainders` does, since the backward may get another engine."""
    softmax = _Softmax(request)
    probs, value, is_dead = softmax.probs, softmax.keys.value, softmax.is_dead
    if request.with_remainders:
        probs = rounded(probs, multiplied_dtype(request))
        value = rounded(value, multiplied_dtype(request)) if request.is_wide else value
    out = softmax.loop.dot("...kgts,...ksd->...kgtd", probs, value)
    out = tokens_first(out if request.operands.q_lengths is None else softmax.without_padding(out))
    peak, total = jnp.where(is_dead, -jnp.inf, softmax.peak), jnp.where(is_dead, 1, softmax.total)
    residual, remainder = sum_and_remainder(peak, jnp.log(total))
    factor = jnp.where(is_dead, 1, 1 / probs.sum(-1, keepdims=True))
    scalars = (merge_heads(x)[..., 0] for x in (residual, factor, remainder))
    return [out if request.with_remainders else out.astype(value.dtype), *scalars]


def _backward(request: Request) -> Gradients:
    softmax, given = _Softmax(request), request.operands
    loop, block, keys, probs = softmax.loop, softmax.block, softmax.keys, softmax.probs
    cotangents, index = request.cotangents, index_along(-2, given.kv_len, given.key.ndim - 1)
    assert cotangents is not None
    key = with_unseen_zeroed(given, request.options, given.key, index).swapaxes(-3, -2)
    query, dout = map(softmax.without_padding, (block.query, loop.heads_first(cotangents.dout)))
    dprobs = loop.dot("...kgtd,...ksd->...kgts", dout, given.value.swapaxes(-3, -2))
    dprobs = jnp.where(probs == 0, 0, dprobs)  # Padding may have overflowed.
    delta = (probs * dprobs).sum(-1, keepdims=True)
    if cotangents.dresidual is not None:
        delta -= loop.split_heads(cotangents.dresidual[..., None])
    dx = probs * (dprobs - delta)

    def summed(terms: Array, like: Any) -> Array:
        return sum_to_shape(merge_heads(terms), like.shape).astype(like.dtype)

    dbias, dslopes = summed(dx, given.bias) if request.with_dbias else None, None
    if request.with_dslopes:
        dslopes = summed(-dx * loop.distances(block, keys.positions(dx.shape)), given.slopes)
    if (derivative := loop.logits(block, keys).derivative) is not None:
        dx = jnp.where(probs == 0, 0, dx * derivative)

    def times_dx(spec: str, x: Array) -> Array:
        if loop.dtype == jnp.float16:  # It would not hold dS.
            return loop.scaled(jnp.einsum(spec, dx, x.astype(loop.wide)))
        return loop.scaled(loop.dot(spec, dx, x))

    dquery = tokens_first(times_dx("...kgts,...ksd->...kgtd", key))
    dkey = times_dx("...kgts,...kgtd->...ksd", query).swapaxes(-3, -2)
    dvalue = loop.dot("...kgts,...kgtd->...ksd", probs, dout).swapaxes(-3, -2)
    dquery, dkey, dvalue = (x.astype(loop.dtype) for x in (dquery, dkey, dvalue))
    return Gradients(dquery, dkey, dvalue, dbias, dslopes)

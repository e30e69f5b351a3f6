"""Finds what the keys have in common, such as a projection's bias, to keep it out of dquery.

A row of the logits' gradient has a known sum, which rounding misses. The excess would multiply that
common part, and can swamp dquery. Any vector near the keys' mean serves as their centre.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fattn._engines.xla.block_loop import BlockLoop
from jax_fattn._problem import Cotangents, Operands
from jax_fattn._problem.mask_forms import QUERIES_PER_WORD
from jax_fattn._problem.visibility import search_rows, seen_keys

_STRIDE, _SAMPLED_FROM = 3, 768
_BUCKETS = 128  # Documents that share one get a blend of their centres.
_PROBED_WORDS = 8
_HIDING_BIAS = -1e3


def centres(loop: BlockLoop) -> tuple[Array, Array]:
    """Those of each query and each key, float32 [*B, tokens or 1, K, D]. Shapes must be static."""
    operands = loop.operands
    stride = _STRIDE if operands.kv_len >= _SAMPLED_FROM else 1
    key = operands.key[..., ::stride, :, :].astype(jnp.float32)
    # Unseen keys may be padding, and hold anything. The weights keep outliers from counting much.
    square = jnp.square(key).sum(-1, keepdims=True)
    counts = _seen(loop)[..., ::stride, :, None] & (square > 1e-30) & (square < jnp.inf)
    weight = jax.lax.rsqrt(square)
    # In one array, which takes one kernel to sum.
    terms = jnp.where(counts, jnp.concatenate([key * weight, weight, jnp.ones_like(weight)], -1), 0)
    if (documents := _documents(operands)) is None:
        centre = _centre(terms.sum(-3, keepdims=True))
        return centre, centre
    members = jax.nn.one_hot(documents[1][..., ::stride] % _BUCKETS, _BUCKETS, dtype=jnp.float32)
    by_bucket = _centre(jnp.einsum("...sc,...skd->...ckd", members, terms))
    of_query, of_key = (
        jnp.take_along_axis(by_bucket, x[..., None, None] % _BUCKETS, -3, mode="clip")
        for x in documents
    )
    return of_query, of_key


def with_centred_keys(loop: BlockLoop, of_key: Array) -> BlockLoop:
    largest = float(jnp.finfo(loop.dtype).max)  # Padding may be that large already.
    key = jnp.clip(loop.operands.key.astype(loop.wide) - of_key, -largest, largest)
    return BlockLoop(loop.operands._replace(key=key.astype(loop.dtype)), loop.options)


def restored(loop: BlockLoop, dquery: Array, of_query: Array, cotangents: Cotangents) -> Array:
    """Centred keys leave out the centre times a row's true sum, which is mostly zero."""
    if cotangents.share is None and cotangents.dresidual is None:
        return dquery
    centre = jnp.repeat(of_query, loop.operands.q_heads // loop.operands.kv_heads, -2)
    lacking = loop.options.scale * _row_sums(cotangents).mT[..., None] * centre
    return (dquery.astype(loop.wide) + lacking).astype(loop.dtype)


def _row_sums(cotangents: Cotangents) -> Array:
    """Of the logits' gradient, [*B, N, T]."""
    out, residual, dout, dresidual, share = cotangents
    sums = jnp.zeros_like(residual) if dresidual is None else dresidual
    if isinstance(share, Array):
        product = (out.astype(share.dtype) * dout.astype(share.dtype)).sum(-1).mT
        sums = share * sums + (1 - share) * product
    return jnp.where(residual == -jnp.inf, 0, sums)


def _centre(sums: Array) -> Array:
    directions, weight, count = sums[..., :-2], sums[..., -2:-1], sums[..., -1:]
    # Directions that have nothing in common add up to a square of about their count.
    is_common = jnp.square(directions).sum(-1, keepdims=True) > 1.5 * count
    return jnp.where(is_common, directions / jnp.where(is_common, weight, 1), 0)


def _positions(operands: Operands, tokens: int) -> Array:
    return jnp.arange(tokens, dtype=jnp.int32).reshape(*[1] * len(operands.batch), -1)


def _documents(operands: Operands) -> tuple[Array, Array] | None:
    """A number for each query's, and for each key's."""
    if operands.segment_ids is not None and operands.key_ids is not None:
        return operands.segment_ids, operands.key_ids
    if (spans := operands.spans) is None:
        return None
    of_query = search_rows(spans[..., 0], _positions(operands, operands.q_len), "right")
    return of_query, search_rows(spans[..., 2], _positions(operands, operands.kv_len), "right")


def _seen(loop: BlockLoop) -> Array:
    """bool [*B, S, K or 1]. It may miss keys that some query sees."""
    operands = loop.operands
    position = _positions(operands, operands.kv_len)
    begin, end = seen_keys(operands, loop.options)
    seen = (position >= begin) & (position < end)
    if operands.key_ids is not None:
        seen &= operands.key_ids >= 0
    if all(x is None for x in (loop.bias, loop.mask, loop.ranges, loop.blocks)):
        return seen[..., None]
    return seen[..., None] & _shown_to_a_few_queries(loop)


def _shown_to_a_few_queries(loop: BlockLoop) -> Array:
    """By the bias and the masks alone."""
    q_len, block = loop.operands.q_len, loop.per_query()
    words = np.unique(
        np.linspace(0, (q_len - 1) // QUERIES_PER_WORD, _PROBED_WORDS, dtype=np.int32)
    )
    queries = (words[:, None] * QUERIES_PER_WORD + np.arange(QUERIES_PER_WORD)).ravel()
    queries = queries[queries < q_len].astype(np.int32)
    few = jax.tree.map(lambda x: x[..., queries if x.shape[-2] == q_len else words, :], block)
    few = few._replace(
        query=jnp.zeros_like(few.query[..., :1]),
        first_key=None,
        end_key=jnp.full_like(few.end_key, loop.operands.kv_len),
        ids=None,
        own_key=None,
    )
    keys = loop.per_key(block)
    logits, _ = loop.logits(
        few, keys._replace(key=jnp.zeros_like(keys.key[..., :1]).swapaxes(-3, -2))
    )
    return (logits > _HIDING_BIAS).any((-3, -2)).mT

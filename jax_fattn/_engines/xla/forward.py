"""The forward of the XLA engine: a loop over blocks of queries, in linear memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._engines.xla.block_loop import Block, BlockLoop, Keys, merge_heads, tokens_first
from jax_fattn._engines.xla.key_store import KeyStore
from jax_fattn._engines.xla.listed_keys import ListedKeys
from jax_fattn._engines.xla.visible_tiles import VisibleTiles
from jax_fattn._problem import Operands, Options
from jax_fattn._problem.fp8 import widened
from jax_fattn._problem.remainders import rounded, sum_and_remainder


def _over_visible_keys(loop: BlockLoop, attend: Callable[[Block, Keys], Any]) -> Any:
    """Joins what `attend` gives for each block of queries, and at least the keys that it sees."""
    rows = loop.per_query()
    if rows.key_indices is not None:
        listed = ListedKeys(loop, rows)
        at_lists = _recomputed(lambda _, block: (None, attend(*listed.at(block))))
        return loop.scan(at_lists, None, rows, listed.most_queries)[1]
    store = KeyStore(loop, rows, is_widened=True)
    tiles = VisibleTiles(loop) if VisibleTiles.pays(loop) else None

    def with_tiles(tiles: VisibleTiles, width: int, block: Block) -> Any:
        if width == tiles.total:
            return attend(block, store.whole())
        return attend(*store.at(block, tiles.positions(tiles.order(block)[..., :width])))

    def step(_: None, block: Block) -> tuple[None, Any]:
        if tiles is None:
            return None, attend(block, store.whole())
        if len(widths := tiles.widths()) == 1:
            return None, with_tiles(tiles, widths[0], block)
        # Without its own checkpoint, a branch would fill in what autodiff keeps of all the others.
        branches = [_recomputed(functools.partial(with_tiles, tiles, width)) for width in widths]
        index = sum((tiles.count(block) > width).astype(jnp.int32) for width in widths[:-1])
        return None, lax.switch(index, branches, block)

    return loop.scan(_recomputed(step), None, rows)[1]


def _recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.checkpoint(function, prevent_cse=False)


def softmax_terms(
    loop: BlockLoop, block: Block, keys: Keys, with_residual: bool = True
) -> tuple[Array, Array, Array, Array]:
    """The weights, the logit that they are relative to, their sum, and whether there is no key."""
    x, _, is_shown, _ = loop.logits(block, keys)
    # The floor keeps a query with no keys finite. Before the reduction it costs no kernel, but
    # XLA then no longer knows the softmax.
    fixed, floor = lax.stop_gradient(x), jnp.finfo(x.dtype).min
    if with_residual:
        peak = jnp.maximum(fixed, floor).max(-1, keepdims=True)
    else:
        peak = jnp.maximum(fixed.max(-1, keepdims=True), floor)
    weights = jnp.exp(x - peak)
    total = weights.sum(-1, keepdims=True)
    is_dead = total == 0 if is_shown is None else (total == 0) | ~is_shown.any(-1, keepdims=True)
    return weights, peak, total, is_dead


def forward(
    operands: Operands, options: Options, with_residual: bool = True, is_wide: bool = False
) -> tuple[Array, Array]:
    """The output and the residual [*B, N, T], in plain JAX that can be differentiated any way.

    `with_residual=False` promises that neither the residual nor any derivative will be used.
    """
    loop = BlockLoop(operands, options)

    def attend(block: Block, keys: Keys) -> tuple[Array, Array]:
        weights, peak, total, is_dead = softmax_terms(loop, block, keys, with_residual)
        if with_residual:
            total = jnp.where(is_dead, 1, total)
            out = loop.weigh(loop.drop(block, keys, weights), keys.value, total)
        else:
            # On a GPU, XLA has one kernel for a whole softmax, if nothing else uses its parts.
            probs = weights / jnp.maximum(total, 0.5)
            out = loop.dot("...kgts,...ksd->...kgtd", loop.drop(block, keys, probs), keys.value)
        out = out if loop.bias is None else jnp.where(is_dead, 0, out)
        out = out if is_wide else out.astype(loop.dtype)
        return out, jnp.where(is_dead, -jnp.inf, peak + jnp.log(total))

    out, residual = _over_visible_keys(loop, attend)
    return tokens_first(out), merge_heads(residual)[..., 0]


def forward_with_remainders(operands: Operands, options: Options, multiplied: Any) -> list[Array]:
    """A wide output, the residual, and the scalars of `Remainders`.

    `multiplied` is a dtype with as many digits as the factors of a product keep.
    """
    loop = BlockLoop(operands, options)

    def attend(block: Block, keys: Keys) -> tuple[Array, ...]:
        weights, peak, total, is_dead = softmax_terms(loop, block, keys)
        weights, total = rounded(weights, multiplied), jnp.where(is_dead, 1, total)
        rate = options.dropout_rate
        kept = jnp.where(loop.keeps(block, keys, weights.shape), weights, 0) if rate else weights
        out = loop.dot("...kgts,...ksd->...kgtd", kept, keys.value) / (total * (1 - rate))
        factor = jnp.where(is_dead, 1, total / weights.sum(-1, keepdims=True))
        residual = sum_and_remainder(jnp.where(is_dead, -jnp.inf, peak), jnp.log(total))
        return jnp.where(is_dead, 0, out), residual[0], factor, residual[1]

    out, *scalars = _over_visible_keys(loop, attend)
    return [tokens_first(out), *(merge_heads(x)[..., 0] for x in scalars)]


def max_logits(operands: Operands, options: Options) -> Array:
    """Each query's greatest visible logit, [*B, N, T], with no gradient."""
    operands = lax.stop_gradient(operands if operands.descale is None else widened(operands))
    loop = BlockLoop(operands, options)
    peaks = _over_visible_keys(loop, lambda *tile: loop.logits(*tile)[0].max(-1, keepdims=True))
    return merge_heads(peaks)[..., 0]


def key_weights(operands: Operands, options: Options) -> Array:
    """The probability of each entry's keys, summed over a group: [*B, T, K, count]."""
    operands = lax.stop_gradient(operands if operands.descale is None else widened(operands))
    loop = BlockLoop(operands, options)

    def weigh(block: Block, keys: Keys) -> Array:
        weights, peak, total, is_dead = softmax_terms(loop, block, keys)
        if operands.sinks is not None:
            total += jnp.exp(loop.split_heads(operands.sinks[..., None, None]) - peak)
        probs = jnp.where(is_dead, 0, weights / total).sum(-3)
        return probs.reshape(*probs.shape[:-1], -1, options.key_block_size).sum(-1)

    return _over_visible_keys(loop, weigh).swapaxes(-3, -2)

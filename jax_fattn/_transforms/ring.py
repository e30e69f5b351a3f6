"""Ring attention's gradient rule, and what one block of it computes in each direction."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jax_fattn._engines.xla.engine import plain_forward
from jax_fattn._problem import Cotangents, Operands, Options, Remainders, accumulator_dtype
from jax_fattn._problem.merging import merge_wide, merge_with_remainders
from jax_fattn._problem.mods.mod import Mod
from jax_fattn._problem.remainders import exact_output, sink_gradients, split_output
from jax_fattn._problem.sinks import scaled_for_sinks
from jax_fattn._problem.varying import vary_alike
from jax_fattn._transforms import primitives
from jax_fattn._transforms.dealing import dealt_ids, ids_to_deal
from jax_fattn._transforms.gradients import (
    CHECKPOINT_NAME,
    past_sinks,
    reverse_mode_only,
    summed_for_sinks,
)
from jax_fattn._transforms.ring_schedules import Kept, Limits, Pass, Share, sweep


class _Whole(NamedTuple):
    """What every rank has all of."""

    scales: Array | None
    score_mod: Mod | None
    mask_mod: Mod | None

    def in_pass(self, block: Any, combine: Any) -> Pass:
        has_mods = bool(self.score_mod or self.mask_mod)
        return Pass(functools.partial(block, self), combine, has_mods, bool(self.mask_mod))


def ring_attention(operands: Operands, sinks: Array | None, options: Options, axis: Any) -> Array:
    """The band in `options` is over the whole sequence."""
    trained = *operands[:3], sinks, operands.score_mod
    data = ids_to_deal(operands.segment_ids), operands.scales, operands.mask_mod
    if options.implementation == "xla":
        return _forward(options, axis, trained, data)
    trained = reverse_mode_only(trained, options)
    return _ring(options.replace(has_other_keys=True).traced_here(), axis, trained, data)


def _operands(query: Array, queries: Share, keys: Share, limits: Limits, whole: _Whole) -> Operands:
    batch = query.shape[:-3]
    ids, kv_ids = dealt_ids(queries.ids), dealt_ids(keys.ids)
    operands = Operands(
        query,
        keys.arrays[0],
        keys.arrays[1],
        kv_lengths=None if (x := limits.kv_length) is None else jnp.broadcast_to(x, batch),
        key_ranges=None if (x := limits.ranges) is None else x[(None,) * (len(batch) + 1)],
        segment_ids=ids,
        kv_segment_ids=kv_ids,
        **whole._asdict(),
    )
    return vary_alike(operands.with_mods(lambda x: x.at_tokens(query.ndim, *limits.positions)))


def _widen(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(accumulator_dtype(x.dtype)), tree)


def _by_token(*scalars: Array) -> tuple[Array, ...]:
    """The schedules slice and move whole pytrees, so [*B, N, T] travels as [*B, T, N, 1]."""
    return tuple(x.mT[..., None] for x in scalars)


def _by_head(*scalars: Array) -> tuple[Array, ...]:
    return tuple(x[..., 0].mT for x in scalars)


def _forward_block(whole: _Whole, queries: Share, keys: Share, limits: Limits) -> Any:
    operands, options = _operands(queries.arrays, queries, keys, limits, whole), limits.options
    results: Any = (
        plain_forward(operands, options)
        if options.implementation == "xla"
        else primitives.forward(operands, options, with_residual=True)
    )
    return (_widen(results[0]), *_by_token(results[1])), None


def _exact_block(whole: _Whole, queries: Share, keys: Share, limits: Limits) -> Any:
    operands = _operands(queries.arrays, queries, keys, limits, whole)
    results: Any = primitives.forward(operands, limits.options, True, with_remainders=True)
    out, residual, _, remainders = results
    return (
        exact_output(out, residual, remainders),
        *_by_token(residual, remainders.residual),
    ), None


def _backward_block(whole: _Whole, queries: Share, keys: Share, limits: Limits) -> Any:
    query, out, next_bits, dout, scalars = queries.arrays
    residual, remainder = _by_head(*scalars)
    remainders = Remainders(next_bits, jnp.ones_like(residual), remainder)
    operands = _operands(query, queries, keys, limits, whole)
    cotangents = Cotangents(out, residual, dout, remainders=remainders)
    mod = whole.score_mod
    terms = mod.float_terms if mod else ()
    grads = primitives.backward(operands, cotangents, limits.options, trained_terms=terms)
    dmod = None
    if mod is not None:

        def in_block(trained: Mod) -> Mod:
            return mod.with_trained(trained).at_tokens(query.ndim, *limits.positions).trained(terms)

        (dmod,) = jax.vjp(in_block, mod.trained(terms))[1](grads.score_mod)
    return _widen(((grads.query, Kept(dmod)), (grads.key, grads.value)))


def _sweep_forward(
    block: Any, merge: Any, options: Options, axis: Any, trained: Any, data: Any
) -> tuple[Array, ...]:
    """`trained` are query, key, value, sinks and score_mod, and `data` ids, scales and mask_mod."""
    (query, key, value, sinks, score_mod), (ids, scales, mask_mod) = trained, data
    direction = _Whole(scales, score_mod, mask_mod).in_pass(block, merge)
    (out, *rest), _ = sweep(direction, Share(query, ids), Share((key, value), ids), options, axis)
    scalars = _by_head(*rest)
    return out if sinks is None else scaled_for_sinks(out, scalars[0], sinks), *scalars


def _forward(options: Options, axis: Any, trained: Any, data: Any) -> Array:
    out, residual = _sweep_forward(_forward_block, merge_wide, options, axis, trained, data)
    return checkpoint_name((out.astype(trained[0].dtype), residual), CHECKPOINT_NAME)[0]


def _backward(options: Options, axis: Any, saved: Any, dout: Array) -> tuple[Any, ...]:
    (query, key, value, sinks, score_mod), (ids, scales, mask_mod), results = saved
    out, next_bits, residual, remainder = results
    remainders = Remainders(next_bits, jnp.ones_like(residual), remainder)
    cotangents = past_sinks(Cotangents(out, residual, dout, None, remainders), sinks)
    dsinks = summed_for_sinks(sink_gradients(cotangents), sinks)
    assert cotangents.remainders is not None
    scalars = _by_token(cotangents.residual, cotangents.remainders.residual)
    direction = _Whole(scales, score_mod, mask_mod).in_pass(
        _backward_block, functools.partial(jax.tree.map, jnp.add)
    )
    queries = Share((query, out, next_bits, dout, scalars), ids)
    (dquery, dmod), dkeys = sweep(direction, queries, Share((key, value), ids), options, axis)
    return *(x.astype(query.dtype) for x in (dquery, *dkeys)), dsinks, dmod.tree


_ring = jax.custom_vjp(_forward, nondiff_argnums=(0, 1))


def _forward_and_pullback(options: Options, axis: Any, trained: Any, data: Any) -> Any:
    wide, *scalars = _sweep_forward(
        _exact_block, merge_with_remainders, options, axis, trained, data
    )
    results = checkpoint_name((*split_output(wide, trained[0].dtype), *scalars), CHECKPOINT_NAME)
    out, saved = results[0], (trained, data, results)
    # Traced now: by the time of the backward, the name of a vmap's axis is no longer bound.
    pullback, constants = jax.closure_convert(
        functools.partial(_backward, options, axis), saved, out
    )
    return out, (jax.tree_util.Partial(pullback), saved, constants)


def _pull_back(_: Options, __: Any, kept: Any, dout: Array) -> tuple[Any, None]:
    pullback, saved, constants = kept
    return pullback(saved, dout, *constants), None


_ring.defvjp(_forward_and_pullback, _pull_back)

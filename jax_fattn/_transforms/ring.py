"""Ring attention's derivatives, and what one block of it computes for each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jax_fattn._engines.xla.engine import plain_forward
from jax_fattn._problem import Cotangents, Operands, Options, Remainders, Results, accumulator_dtype
from jax_fattn._problem.merging import merge_wide, merge_with_remainders
from jax_fattn._problem.mods.mod import Mod
from jax_fattn._problem.remainders import exact_output, joined_output, sink_gradients, split_output
from jax_fattn._problem.sinks import results_with_sinks
from jax_fattn._problem.tangents import MovedResults, Moves, Trained, sink_gradient_tangents
from jax_fattn._problem.varying import vary_alike
from jax_fattn._transforms import primitives
from jax_fattn._transforms.dealing import dealt_ids, ids_to_deal
from jax_fattn._transforms.debug_checks import from_bits, to_bits
from jax_fattn._transforms.derivatives import CHECKPOINT_NAME, Pair, Saved
from jax_fattn._transforms.gradients import cotangents_of, summed_for_sinks
from jax_fattn._transforms.reverse_only import guarded, with_derivatives
from jax_fattn._transforms.ring_schedules import Kept, Limits, Pass, Share, Totals, sweep


class _Whole(NamedTuple):
    """What every rank has all of."""

    scales: Array | None
    score_mod: Mod | None
    mask_mod: Mod | None
    moved_terms: tuple[Mod | None, ...]  # One is for each direction.

    def in_block(self, trained: Mod, rank: int, limits: Limits) -> Mod:
        """A block's share of some of the score_mod's terms, or of their tangents."""
        assert self.score_mod is not None
        placed = self.score_mod.with_trained(trained).at_tokens(rank, *limits.positions)
        return placed.trained(Trained(score_mod=trained).terms)


class _Side(NamedTuple):
    """The arrays of a `Share`. A key's are pairs, with its value."""

    vectors: Any
    tangents: tuple[Any, ...]  # One is for each direction.
    saved: Any = None  # A derivative needs these of a query.


def ring_attention(operands: Operands, sinks: Array | None, options: Options, axis: Any) -> Array:
    """The band in `options` is over the whole sequence."""
    operands = operands._replace(sinks=sinks)
    if options.implementation == "xla":
        return _Ring(options, axis).forward(operands).out
    rules = _Ring(options.replace(has_other_keys=True).traced_here(), axis)
    return with_derivatives(rules, guarded(operands, options), options).out


@dataclasses.dataclass(frozen=True)
class _Ring:
    options: Options
    axis: Any

    @property
    def axis_names(self) -> tuple[Any, ...]:
        return tuple(self.axis) if isinstance(self.axis, tuple) else (self.axis,)

    def forward(self, operands: Operands) -> Results:
        (out, residual), _ = self._sweep(_forward_block, merge_wide, operands)
        out, residual = _past_sinks(operands.sinks, out, residual)
        return Results(
            checkpoint_name((out.astype(operands.query.dtype), residual), CHECKPOINT_NAME)[0]
        )

    def forward_and_saved(self, operands: Operands) -> tuple[Results, Saved]:
        (wide, *scalars), _ = self._sweep(_exact_block, merge_with_remainders, operands)
        out, next_bits = split_output(
            _past_sinks(operands.sinks, wide, scalars[0])[0], operands.query.dtype
        )
        residual, remainder = to_bits(_by_head(*scalars))
        return Results(out), Saved(out, residual, (next_bits, remainder))

    def tangent(self, operands: Operands, saved: Saved, tangents: Trained) -> Pair:
        return self._wide_tangents(operands, (tangents,))[0].astype(saved.out.dtype), None

    def second_tangent(self, operands: Operands, tangents: Trained, outer: Trained) -> Pair:
        return self._wide_tangents(operands, (tangents, outer))[0].astype(
            operands.query.dtype
        ), None

    def backward(
        self, operands: Operands, saved: Saved, cotangents: Pair, wanted: Trained
    ) -> Trained:
        given = _cotangents(operands, saved, cotangents[0])
        return self._gradients(operands, given, sink_gradients(given), wanted)

    def second(
        self,
        operands: Operands,
        saved: Saved,
        cotangents: Pair,
        tangents: Trained,
        moved: Pair,
        wanted: Trained,
    ) -> Trained:
        given = _cotangents(operands, saved, cotangents[0])
        _, centres = self._wide_tangents(operands, (tangents,))
        out, residual = self._wide_tangents(operands, (tangents,), *_by_token(centres))
        sinks = (
            None
            if tangents.sinks is None
            else jnp.expand_dims(tangents.sinks, range(len(operands.batch)))
        )
        moves = Moves(tangents._replace(sinks=sinks), MovedResults(out, residual, moved[0]))
        return self._gradients(operands, given, sink_gradient_tangents(given, moves), wanted, moves)

    def _sweep(
        self,
        block: Any,
        combine: Any,
        operands: Operands,
        directions: tuple[Trained, ...] = (),
        saved: Any = None,
    ) -> Totals:
        moved_terms = tuple(x.score_mod for x in directions)
        whole = _Whole(operands.scales, operands.score_mod, operands.mask_mod, moved_terms)
        has_mods = bool(whole.score_mod or whole.mask_mod)
        own_pass = Pass(functools.partial(block, whole), combine, has_mods, bool(whole.mask_mod))
        ids = ids_to_deal(operands.segment_ids)
        queries = Share(_Side(operands.query, tuple(x.query for x in directions), saved), ids)
        keys = Share(_Side(operands[1:3], tuple(x[1:3] for x in directions)), ids)
        return sweep(own_pass, queries, keys, self.options, self.axis)

    def _wide_tangents(
        self, operands: Operands, directions: tuple[Trained, ...], centres: Array | None = None
    ) -> tuple[Array, Array]:
        """Differentiates along one direction, or along one and then another.

        A block's tangent needs the block's own output, so this runs the forward again.
        """
        zero = jax.tree.map(jnp.zeros_like, operands.sinks)
        moved = [zero if x.sinks is None else x.sinks for x in directions]
        merge, finish = (
            _on_pairs(merge_with_remainders),
            _on_pairs(lambda x, total: _past_sinks(x, *total[:2])),
        )
        sinks: Any = operands.sinks, moved[0]
        if len(directions) > 1:
            merge, finish, sinks = _on_pairs(merge), _on_pairs(finish), (sinks, (moved[1], zero))
        totals, _ = self._sweep(_tangent_block, merge, operands, directions, centres)
        _, found = finish(sinks, totals)
        return found[1] if len(directions) > 1 else found

    def _gradients(
        self,
        operands: Operands,
        given: Cotangents,
        of_sinks: Array | None,
        wanted: Trained,
        moves: Moves | None = None,
    ) -> Trained:
        assert given.remainders is not None
        scalars = _by_token(given.residual, given.remainders.residual)
        moved = moves and moves.results
        moved = moved and moved._replace(residual=_by_token(moved.residual)[0])
        saved = given.out, given.remainders.out, given.dout, scalars, moved
        block = functools.partial(_backward_block, wanted.terms)
        add = functools.partial(jax.tree.map, jnp.add)
        (dquery, dmod), dkeys = self._sweep(
            block, add, operands, (moves.tangents,) if moves else (), saved
        )
        vectors = (x.astype(operands.query.dtype) for x in (dquery, *dkeys))
        return Trained(*vectors)._replace(
            sinks=summed_for_sinks(of_sinks, operands.sinks), score_mod=dmod.tree
        )


def _on_pairs(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function of arguments that come with their tangents, as its result does."""
    return lambda *pairs: jax.jvp(function, [x for x, _ in pairs], [t for _, t in pairs])


def _past_sinks(sinks: Array | None, out: Array, by_token: Array) -> tuple[Array, Array]:
    return results_with_sinks(out, _by_head(by_token)[0], sinks)


def _cotangents(operands: Operands, saved: Saved, dout: Array) -> Cotangents:
    next_bits, remainder = saved.remainders
    remainders = Remainders(next_bits, to_bits(jnp.ones_like(from_bits(remainder))), remainder)
    return cotangents_of(saved._replace(remainders=remainders), operands.sinks, dout, None)


def _operands(whole: _Whole, queries: Share, keys: Share, limits: Limits) -> Operands:
    query, (key, value) = queries.arrays.vectors, keys.arrays.vectors
    batch = query.shape[:-3]
    ids, kv_ids = dealt_ids(queries.ids), dealt_ids(keys.ids)
    operands = Operands(
        query,
        key,
        value,
        kv_lengths=None if (x := limits.kv_length) is None else jnp.broadcast_to(x, batch),
        key_ranges=None if (x := limits.ranges) is None else x[(None,) * (len(batch) + 1)],
        segment_ids=ids,
        kv_segment_ids=kv_ids,
        scales=whole.scales,
        score_mod=whole.score_mod,
        mask_mod=whole.mask_mod,
    )
    return vary_alike(operands.with_mods(lambda x: x.at_tokens(query.ndim, *limits.positions)))


def _directions(whole: _Whole, queries: Share, keys: Share, limits: Limits) -> list[Trained]:
    query, found = queries.arrays.vectors, []
    for of_query, of_key, terms in zip(
        queries.arrays.tangents, keys.arrays.tangents, whole.moved_terms, strict=True
    ):
        mod = terms and whole.in_block(terms, query.ndim, limits)
        found.append(Trained(of_query, *of_key)._replace(score_mod=mod))
    return vary_alike((found, query))[0]


def _widen(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(accumulator_dtype(x.dtype)), tree)


def _by_token(*scalars: Array) -> tuple[Array, ...]:
    """The schedules slice and move whole pytrees, so [*B, N, T] travels as [*B, T, N, 1]."""
    return tuple(x.mT[..., None] for x in scalars)


def _by_head(*scalars: Array) -> tuple[Array, ...]:
    return tuple(x[..., 0].mT for x in scalars)


def _forward_block(whole: _Whole, queries: Share, keys: Share, limits: Limits) -> Any:
    operands, options = _operands(whole, queries, keys, limits), limits.options
    results: Any = (
        plain_forward(operands, options)
        if options.implementation == "xla"
        else primitives.forward(operands, options, with_residual=True)
    )
    return (_widen(results[0]), *_by_token(results[1])), None


def _exact_results(operands: Operands, options: Options) -> tuple[Cotangents, tuple[Array, ...]]:
    """They come as a derivative takes them, and as a total."""
    results: Any = primitives.forward(operands, options, True, with_remainders=True)
    out, residual, remainders = results.out, results.residual, results.remainders
    total = exact_output(out, residual, remainders), *_by_token(residual, remainders.residual)
    return Cotangents(out, residual, None, remainders=remainders), total  # type: ignore[arg-type]


def _exact_block(whole: _Whole, queries: Share, keys: Share, limits: Limits) -> Any:
    return _exact_results(_operands(whole, queries, keys, limits), limits.options)[1], None


def _tangent_block(whole: _Whole, queries: Share, keys: Share, limits: Limits) -> Any:
    operands = _operands(whole, queries, keys, limits)
    first, *outer = _directions(whole, queries, keys, limits)
    saved, total = _exact_results(operands, limits.options)
    centres = None if (x := queries.arrays.saved) is None else _by_head(x)[0]

    def moved(moves: Moves) -> tuple[Array, ...]:
        out, next_bits, residual = primitives.tangent(operands, saved, moves, limits.options)
        return joined_output(out, next_bits), *_by_token(residual, jnp.zeros_like(residual))

    pair = total, moved(Moves(first, centres=centres))
    if not outer:
        return pair, None
    return (pair, (moved(Moves(outer[0])), moved(Moves(first, outer=outer[0])))), None


def _backward_block(
    terms: tuple[int, ...], whole: _Whole, queries: Share, keys: Share, limits: Limits
) -> Any:
    out, next_bits, dout, scalars, moved = queries.arrays.saved
    residual, remainder = _by_head(*scalars)
    remainders = Remainders(next_bits, jnp.ones_like(residual), remainder)
    operands, moves = _operands(whole, queries, keys, limits), None
    cotangents = Cotangents(out, residual, dout, remainders=remainders)
    if moved is not None:
        moved = moved._replace(residual=_by_head(moved.residual)[0])
        moves = Moves(_directions(whole, queries, keys, limits)[0], moved)
    grads = primitives.backward(
        operands, cotangents, limits.options, trained_terms=terms, moves=moves
    )
    dmod = None
    if (mod := whole.score_mod) is not None:
        in_block = functools.partial(whole.in_block, rank=out.ndim, limits=limits)
        (dmod,) = jax.vjp(in_block, mod.trained(terms))[1](grads.score_mod)
    return _widen(((grads.query, Kept(dmod)), (grads.key, grads.value)))

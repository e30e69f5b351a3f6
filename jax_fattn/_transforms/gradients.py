"""A call's derivatives on one device, by the primitives. To them, sinks only raise the residual."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jax_fattn._problem import Cotangents, Operands, Options, Results
from jax_fattn._problem.remainders import joined_output, sum_and_remainder
from jax_fattn._problem.sinks import residual_with_sinks
from jax_fattn._problem.tangents import MovedResults, Moves, OutputTangents, Trained
from jax_fattn._transforms import primitives
from jax_fattn._transforms.debug_checks import from_bits, to_bits
from jax_fattn._transforms.derivatives import Pair, Saved
from jax_fattn._transforms.reverse_only import guarded, with_derivatives


def differentiable(
    operands: Operands, sinks: Array | None, options: Options, with_residual: bool
) -> Results:
    operands, options = guarded(operands._replace(sinks=sinks), options), options.traced_here()
    # JAX cannot differentiate what takes explicit axes off a primitive.
    is_mappable = sinks is None and not jax.sharding.get_abstract_mesh().explicit_axes
    if operands.bias is not None and is_mappable:
        return primitives.forward(operands, options, with_residual, primitive=primitives.mappable_p)
    return with_derivatives(_Local(options, with_residual, 0), operands, options)


def _differentiate_mapped(
    arrays: Any,
    tangents: Any,
    *,
    tree: Any,
    options: Options,
    with_residual: bool,
    with_remainders: bool,
    mapped_dims: int,
) -> Any:
    places, _ = tree.unflatten(range(len(arrays)))
    trained = jax.tree.leaves([getattr(places, name) for name in Trained._fields])
    moving = {i: tangents[i] for i in trained if not isinstance(tangents[i], ad.Zero)}
    rules = _Local(options, with_residual, mapped_dims)

    def attend(moved: dict[int, Array]) -> list[Array]:
        operands, _ = tree.unflatten([moved.get(i, x) for i, x in enumerate(arrays)])
        return jax.tree.leaves(with_derivatives(rules, operands, options))

    return jax.jvp(attend, [{i: arrays[i] for i in moving}], [moving])


ad.primitive_jvps[primitives.mappable_p] = _differentiate_mapped


@dataclasses.dataclass(frozen=True)
class _Local:
    """The operands that it gets have one sink for each head."""

    options: Options
    with_residual: bool
    mapped_dims: int
    axis_names = ()

    def forward(self, operands: Operands) -> Results:
        results = primitives.forward(
            _by_row(operands, operands), self.options, self.with_residual, self.mapped_dims
        )
        return self._with_sinks(results, operands)

    def forward_and_saved(self, operands: Operands) -> tuple[Results, Saved]:
        results = primitives.forward(
            _by_row(operands, operands), self.options, True, self.mapped_dims, with_remainders=True
        )
        saved = Saved(results.out, *to_bits((results.residual, results.remainders)))
        return self._with_sinks(results._replace(remainders=None), operands), saved

    def tangent(self, operands: Operands, saved: Saved, tangents: Trained) -> Pair:
        found = self._output_tangents(operands, saved, Moves(tangents))
        return found.out, found.residual

    def second_tangent(self, operands: Operands, tangents: Trained, outer: Trained) -> Pair:
        found = self._output_tangents(
            operands, None, Moves(tangents, outer=_by_row(outer, operands))
        )
        return found.out, found.residual

    def backward(
        self, operands: Operands, saved: Saved, cotangents: Pair, wanted: Trained
    ) -> Trained:
        given = cotangents_of(saved, operands.sinks, *_with_dout(saved, cotangents))
        return self._gradients(operands._replace(sinks=None), operands.sinks, given, wanted)

    def second(
        self,
        operands: Operands,
        saved: Saved,
        cotangents: Pair,
        tangents: Trained,
        moved: Pair,
        wanted: Trained,
    ) -> Trained:
        # XLA merges this with the tangent that the same program is likely to have.
        centres = self._output_tangents(operands, saved, Moves(tangents)).residual
        out, next_bits, residual = self._output_tangents(
            operands, saved, Moves(tangents, centres=centres)
        )
        given = cotangents_of(saved, operands.sinks, *_with_dout(saved, cotangents))
        dresidual = cotangents_of(saved, operands.sinks, *moved).dresidual
        results = MovedResults(joined_output(out, next_bits), residual, moved[0], dresidual)
        moves = Moves(_by_row(tangents, operands), results)
        return self._gradients(_by_row(operands, operands), operands.sinks, given, wanted, moves)

    @property
    def _later_options(self) -> Options:
        return self.options.without_extras()

    def _with_sinks(self, results: Results, operands: Operands) -> Results:
        if results.residual is None or not self.with_residual:
            return results._replace(residual=None)
        return results._replace(residual=residual_with_sinks(results.residual, operands.sinks))

    def _output_tangents(
        self, operands: Operands, saved: Saved | None, moves: Moves
    ) -> OutputTangents:
        given = saved and cotangents_of(saved, operands.sinks, None, None)
        moves = moves._replace(tangents=_by_row(moves.tangents, operands))
        return primitives.tangent(
            _by_row(operands, operands), given, moves, self._later_options, self.mapped_dims
        )

    def _gradients(
        self,
        operands: Operands,
        sinks: Array | None,
        given: Cotangents,
        wanted: Trained,
        moves: Moves | None = None,
    ) -> Trained:
        flags = wanted.bias is not None, wanted.slopes is not None
        grads = primitives.backward(
            operands, given, self._later_options, *flags, self.mapped_dims, wanted.terms, moves
        )
        return Trained(*grads._replace(sinks=summed_for_sinks(grads.sinks, sinks)))


def _by_row(arrays: Any, operands: Operands) -> Any:
    """Gives each row its own sinks, or their tangents."""
    shape = (*operands.batch, operands.q_heads)
    return (
        arrays
        if arrays.sinks is None
        else arrays._replace(sinks=jnp.broadcast_to(arrays.sinks, shape))
    )


def _with_dout(saved: Saved, cotangents: Pair) -> Pair:
    dout, dresidual = cotangents
    return jnp.zeros_like(saved.out) if dout is None else dout, dresidual


def cotangents_of(
    saved: Saved, sinks: Array | None, dout: Any, dresidual: Array | None
) -> Cotangents:
    """Makes what the backward needs. What is saved has the keys' own residual."""
    residual, remainders = from_bits(saved[1:])
    is_dead = residual == -jnp.inf
    sink = None if sinks is None else sinks.reshape(*[1] * (residual.ndim - 2), -1, 1)
    is_inert = is_dead if sink is None else is_dead | (sink == jnp.inf)
    if dresidual is not None:
        dresidual = jnp.where(is_inert, 0, dresidual)  # Often NaN there, from arithmetic on inf.
    if sink is None:
        return Cotangents(saved.out, residual, dout, dresidual, remainders)

    lead = sink.astype(residual.dtype) - residual
    weight = jnp.where(is_inert, 0, jax.nn.sigmoid(lead - remainders.residual))
    # This far above the keys' own, all their weights are zero, and no kernel meets infinity.
    rise = jnp.minimum(jnp.logaddexp(lead, remainders.residual), abs(residual) + 1e4)
    total, remainder = sum_and_remainder(residual, jnp.where(is_dead, 0, rise))
    remainders = remainders._replace(residual=remainder)
    return Cotangents(saved.out, total, dout, dresidual, remainders, weight)


def summed_for_sinks(terms: Array | None, sinks: Array | None) -> Array | None:
    if terms is None or sinks is None:
        return None
    return terms.sum((*range(terms.ndim - 2), -1)).astype(sinks.dtype)

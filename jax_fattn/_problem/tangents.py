"""The arrays of forward mode and of second derivatives. A tangent that is None is zero."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_fattn._problem import Cotangents, Operands
from jax_fattn._problem.mods.mod import Mod
from jax_fattn._problem.remainders import delta_of, exact_output, less_dresidual


class Trained(NamedTuple):
    """The operands that have derivatives, or their tangents. It has the fields of `Gradients`."""

    query: Any = None
    key: Any = None
    value: Any = None
    bias: Any = None
    slopes: Any = None
    sinks: Any = None
    score_mod: Mod | None = None  # It has None for each of the other terms.

    @classmethod
    def of(cls, operands: Operands) -> "Trained":
        mod = operands.score_mod
        own = cls(*(getattr(operands, name) for name in cls._fields))
        return own._replace(score_mod=mod and mod.trained(mod.float_terms))

    @property
    def terms(self) -> tuple[int, ...]:
        """The numbers of those that it has."""
        terms = self.score_mod.terms if self.score_mod else ()
        return tuple(i for i, x in enumerate(terms) if x is not None)

    def where(self, given: "Trained") -> "Trained":
        """Keeps only the arrays that `given` has."""
        return jax.tree.map(
            lambda theirs, x: None if theirs is None else x,
            given,
            self,
            is_leaf=lambda x: x is None,
        )

    def put_in(self, operands: Operands) -> Operands:
        own = {name: x for name, x in self._asdict().items() if x is not None}
        if operands.score_mod and self.score_mod:
            own["score_mod"] = operands.score_mod.with_trained(self.score_mod)
        return operands._replace(**own)


class MovedResults(NamedTuple):
    """The tangents of a forward's results, and of their cotangents."""

    out: Array  # It is wide.
    residual: Array
    dout: Array | None = None
    dresidual: Array | None = None


class Moves(NamedTuple):
    """The direction of a derivative."""

    tangents: Trained
    results: MovedResults | None = None  # With these, it is the backward's derivative.
    outer: Trained | None = None  # With these, it is the tangent's.
    # [*B, N, T]: the residual's tangent, as an earlier call found it. The output's is then true
    # enough for a delta, and comes with its next bits.
    centres: Array | None = None

    def has_next_bits(self, dtype: Any) -> bool:
        return self.centres is not None and jnp.dtype(dtype).itemsize == 2


class OutputTangents(NamedTuple):
    out: Array
    next_bits: Array | None  # These are as in `Remainders`.
    residual: Array  # It counts the sinks.


def along(function: Callable[[Operands], Any], operands: Operands, tangents: Trained) -> Any:
    """The tangent of the function's result."""
    moving = Trained.of(operands).where(tangents)
    return jax.jvp(lambda x: function(x.put_in(operands)), [moving], [tangents])[1]


def delta_tangent(cotangents: Cotangents, moved: MovedResults) -> Array:
    """The tangent of `delta_of`."""
    out, residual, dout, _, remainders, _ = cotangents
    terms = moved.out * dout.astype(moved.out.dtype)
    if moved.dout is not None:
        terms += exact_output(out, residual, remainders) * moved.dout.astype(terms.dtype)
    return jnp.where(residual == -jnp.inf, 0, terms.sum(-1).mT)  # Padding may hold NaN.


def sink_gradient_tangents(cotangents: Cotangents, moves: Moves) -> Array | None:
    """The tangent of `sink_gradients`."""
    if (weights := cotangents.sink_weights) is None or (moved := moves.results) is None:
        return None
    sinks = moves.tangents.sinks
    lead = -moved.residual if sinks is None else sinks[..., None] - moved.residual
    terms = lead * less_dresidual(delta_of(cotangents), cotangents.dresidual)
    terms += less_dresidual(delta_tangent(cotangents, moved), moved.dresidual)
    return jnp.where(weights == 0, 0, -weights * terms)

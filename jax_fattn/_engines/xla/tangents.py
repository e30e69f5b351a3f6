"""Tangents and second derivatives in the XLA engine, in linear memory: a jvp keeps nothing."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_fattn._engines.padding import with_zero_padding
from jax_fattn._engines.plan import Answer, Plan, Refusal, Request
from jax_fattn._engines.xla.engine import SUPPORTED, as_multiplied, gradients
from jax_fattn._engines.xla.forward import forward
from jax_fattn._problem import Gradients, Operands
from jax_fattn._problem.remainders import delta_of, split_output
from jax_fattn._problem.sinks import results_with_sinks
from jax_fattn._problem.tangents import Moves, OutputTangents, Trained, along, delta_tangent


def plan(request: Request) -> Answer:
    if findings := request.beyond(SUPPORTED | {"sinks"}):
        return Refusal(tuple(findings))
    assert request.moves is not None
    run = _of_forward if request.moves.results is None else _of_backward
    return Plan("xla", functools.partial(run, request, request.moves))


def _of_forward(request: Request, moves: Moves) -> OutputTangents:
    def attend(operands: Operands) -> tuple[Array, Array]:
        operands, _ = with_zero_padding(operands, None)
        out, residual = forward(operands, request.options, is_wide=True)
        return results_with_sinks(out, residual, operands.sinks)

    tangent, given = functools.partial(along, attend, tangents=moves.tangents), request.operands
    out, residual = tangent(given) if moves.outer is None else along(tangent, given, moves.outer)
    if moves.centres is None:
        return OutputTangents(out.astype(given.query.dtype), None, residual)
    return OutputTangents(*split_output(out, given.query.dtype), residual)


def _of_backward(request: Request, moves: Moves) -> Gradients:
    operands, cotangents, moved = request.operands, request.cotangents, moves.results
    assert cotangents is not None and moved is not None
    rounded = cotangents._replace(dout=as_multiplied(request, cotangents.dout))
    if moved.dout is not None:
        moved = moved._replace(dout=as_multiplied(request, moved.dout))
    of_rows = {name: x for name, x in moved._asdict().items() if x is not None and name != "out"}

    def differentiate(trained: Trained, rows: dict[str, Any], delta: Array) -> Gradients:
        return gradients(request, trained.put_in(operands), cotangents._replace(**rows), delta)

    # A cotangent that is absent is zero, and may yet have a tangent.
    given = cotangents._asdict()
    rows = {
        name: jnp.zeros_like(x) if given[name] is None else given[name]
        for name, x in of_rows.items()
    }
    primals = Trained.of(operands).where(moves.tangents), rows, delta_of(rounded)
    return jax.jvp(
        differentiate, primals, (moves.tangents, of_rows, delta_tangent(rounded, moved))
    )[1]

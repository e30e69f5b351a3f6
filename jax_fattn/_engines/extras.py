"""Sinks, greatest logits, key weights and remainders, made by XLA around an engine without them.

Asked for remainders, XLA's engine gives a wide output and their scalars. cuDNN has none to give.
"""

from typing import Any

import jax.numpy as jnp

from jax_fattn._engines.plan import Answer, Planner, Refusal, Request
from jax_fattn._engines.xla.engine import plain_key_weights
from jax_fattn._engines.xla.forward import max_logits
from jax_fattn._problem import Remainders, Results
from jax_fattn._problem.remainders import sink_gradients, split_output
from jax_fattn._problem.sinks import scaled_for_sinks


def with_extras(plan: Planner, request: Request) -> Answer:
    if (cotangents := request.cotangents) is not None:
        answer = plan(request.replace(cotangents=cotangents._replace(sink_weights=None)))
        if isinstance(answer, Refusal):
            return answer
        return answer.then(lambda grads: grads._replace(sinks=sink_gradients(cotangents)))
    operands, options = request.operands, request.options
    answer = plan(
        request.replace(
            operands=operands._replace(sinks=None),
            options=options.without_extras(),
            with_residual=request.with_residual or operands.sinks is not None,
        )
    )
    if isinstance(answer, Refusal):
        return answer

    def finish(results: Any) -> Results:
        (out, residual, *scalars), remainders = results, None
        if operands.sinks is not None:
            out = out.astype(residual.dtype) if request.with_remainders else out
            out = scaled_for_sinks(out, residual, operands.sinks)
        if request.with_remainders:
            out, next_bits = split_output(out, operands.query.dtype)
            scalars = scalars or [jnp.ones_like(residual), jnp.zeros_like(residual)]
            remainders = Remainders(next_bits, *scalars)
        return Results(
            out,
            residual if request.with_residual else None,
            max_logits(operands, options) if options.return_max_logits else None,
            remainders,
            plain_key_weights(operands, options) if options.return_key_weights else None,
        )

    is_slowed = options.return_max_logits and answer.engine != "xla"
    return answer.then(
        finish, *["XLA computes the logits again, for return_max_logits"] * is_slowed
    )


def with_key_weights(plan: Planner, request: Request) -> Answer:
    """For an engine that has all the other extras."""
    operands, options = request.operands, request.options
    answer = plan(request.replace(options=options.replace(return_key_weights=False)))
    if isinstance(answer, Refusal) or not options.return_key_weights:
        return answer
    return answer.then(
        lambda results: results._replace(key_weights=plain_key_weights(operands, options)),
        "XLA computes the logits again, for return_key_weights",
    )

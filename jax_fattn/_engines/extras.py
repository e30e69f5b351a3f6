"""Sinks and the greatest logits, made with XLA around the forward of an engine that lacks them."""

from typing import Any

from jax_fattn._engines.plan import Answer, Planner, Refusal, Request
from jax_fattn._engines.xla.forward import max_logits
from jax_fattn._problem import Results
from jax_fattn._problem.sinks import scaled_for_sinks


def with_extras(plan: Planner, request: Request) -> Answer:
    if request.is_backward:
        return plan(request)
    operands, options = request.operands, request.options
    answer = plan(
        request.replace(
            operands=operands._replace(sinks=None),
            options=options.replace(return_max_logits=False),
            with_residual=request.with_residual or operands.sinks is not None,
        )
    )
    if isinstance(answer, Refusal):
        return answer

    def finish(results: Any) -> Results:
        out, residual = results
        return Results(
            out if operands.sinks is None else scaled_for_sinks(out, residual, operands.sinks),
            residual if request.with_residual else None,
            max_logits(operands, options) if options.return_max_logits else None,
        )

    is_slowed = options.return_max_logits and answer.engine != "xla"
    return answer.then(
        finish, *["XLA computes the logits again, for return_max_logits"] * is_slowed
    )

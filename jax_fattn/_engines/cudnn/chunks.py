"""A rank's causal chunks of queries, as a call for each. As ranges they would be a dense mask."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_fattn._engines.plan import Answer, Plan, Planner, Refusal, Request
from jax_fattn._problem import Gradients, accumulator_dtype


def plan_by_chunk(plan: Planner, request: Request) -> Answer:
    assert request.operands.chunk_starts is not None
    plans: list[Plan] = []
    for number in range(request.operands.chunk_starts.shape[-1]):
        if isinstance(answer := plan(_of_chunk(request, number)), Refusal):
            return answer
        plans.append(answer)

    def run() -> Any:
        first, *rest = zip(*(tuple(x.run()) for x in plans), strict=True)
        if request.is_backward:
            return Gradients(jnp.concatenate(first, -3), _summed(rest[0]), _summed(rest[1]))
        residuals = rest[0]
        return jnp.concatenate(first, -3), None if residuals[0] is None else jnp.concatenate(
            residuals, -1
        )

    return plans[0].replace(run=run, wants_structure=False)


def _of_chunk(request: Request, number: int) -> Request:
    """Its last query is the newest of the keys that it sees."""
    operands, cotangents = request.operands, request.cotangents
    assert operands.chunk_starts is not None
    size = operands.q_len // operands.chunk_starts.shape[-1]
    cut = functools.partial(
        jax.lax.slice_in_dim, start_index=number * size, limit_index=(number + 1) * size
    )
    if cotangents is not None:
        cotangents = jax.tree.map(
            lambda x: cut(x, axis=-3 if x.ndim == operands.query.ndim else -1), cotangents
        )
    return request.replace(
        operands=operands._replace(
            query=cut(operands.query, axis=-3),
            kv_lengths=operands.chunk_starts[..., number] + size,
            key_ranges=None,
            chunk_starts=None,
        ),
        options=request.options.replace(
            left=request.options.chunk_left, right=0, bottom_right=True
        ),
        cotangents=cotangents,
    )


def _summed(shares: Any) -> jax.Array:
    dtype = shares[0].dtype
    return functools.reduce(jnp.add, (x.astype(accumulator_dtype(dtype)) for x in shares)).astype(
        dtype
    )

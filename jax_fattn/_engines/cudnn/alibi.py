"""ALiBi for cuDNN, as a bias of all pairs."""

import math

import jax.numpy as jnp

from jax_fattn._engines.plan import Answer, Finding, Planner, Refusal, Request
from jax_fattn._problem import Gradients, sum_to_shape
from jax_fattn._problem.mask_forms import index_along
from jax_fattn._problem.visibility import own_keys

_AFFORDABLE_PAIRS = 2**28  # The limit is on one device.
_NO_ROOM = Finding(
    "alibi_slopes",
    "cuDNN takes alibi_slopes only as a bias of all pairs: not for ragged or paged calls, nor if "
    "that would take over 1 GiB. Use attention on shorter rows.",
)


def plan_as_bias(plan: Planner, request: Request) -> Answer:
    operands, given = request.operands, request.operands.bias
    assert operands.slopes is not None
    if operands.spans is not None or operands.page_table is not None:
        return Refusal((_NO_ROOM,))
    key = index_along(-1, operands.kv_len, operands.query.ndim)
    slopes = operands.slopes
    distance = abs(own_keys(operands, request.options)[..., None, :, None] - key)
    bias = -slopes * distance
    bias = bias if given is None else bias + given.astype(jnp.float32)
    # Mapped dimensions do not count: with dropout, both directions must get one engine.
    pairs = math.prod(bias.shape[request.mapped_dims :]) // request.site.devices
    is_named = request.options.implementation == "cudnn"
    if operands.is_static and pairs > _AFFORDABLE_PAIRS and not is_named:
        return Refusal((_NO_ROOM,))
    answer = plan(
        request.replace(
            operands=operands._replace(bias=bias, slopes=None),
            options=request.options.replace(counts_from_end=False),
            with_dbias=request.with_dbias or request.with_dslopes,
            with_dslopes=False,
        )
    )
    if isinstance(answer, Refusal):
        as_bias = "cuDNN gets alibi_slopes as a float32 bias, and "
        return Refusal(
            tuple(Finding(x, as_bias * (x == "float32 bias") + text) for x, text in answer.findings)
        )

    def as_given(grads: Gradients) -> Gradients:
        dbias, grads = grads.bias, grads._replace(bias=None)
        if dbias is not None and request.with_dslopes:
            grads = grads._replace(slopes=-sum_to_shape(dbias * distance, slopes.shape))
        if dbias is not None and given is not None and request.with_dbias:
            grads = grads._replace(bias=sum_to_shape(dbias, given.shape).astype(given.dtype))
        return grads

    text = "cuDNN gets alibi_slopes as a bias of all pairs, which lasts only for the call"
    return answer.then(as_given if request.is_backward else lambda results: results, text)

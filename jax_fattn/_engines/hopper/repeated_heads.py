"""Gives a causal backward with few tiles of keys more of them, by repeating its key/value heads.

The kernel would else split each tile's queries at places of its own. Its items then no longer meet
in L2, and memory bounds them.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_fattn._engines.hopper.slices import workers
from jax_fattn._engines.native.call import shape_of
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._engines.plan import Answer, Refusal
from jax_fattn._ffi import native
from jax_fattn._problem import Gradients

_CACHED_BYTES = 32 << 20  # L2 keeps so many of the queries, dout and the sums of dquery.
_LEAST_KEYS = 2048  # On shorter rows the copies cost too much.
_TILES_OF_A_WORKER = 2  # With more than so many, causal tiles are not split.


def with_repeated_heads(plan: Callable[[Any], Answer], request: NativeRequest) -> Answer:
    operands = request.operands
    if (repeats := _repeats(request)) == 1:
        return plan(request)
    key, value = (jnp.repeat(x, repeats, -2) for x in (operands.key, operands.value))
    answer = plan(request.replace(operands=operands._replace(key=key, value=value)))
    if isinstance(answer, Refusal):
        return answer

    def summed(x: Array) -> Array:
        by_copy = x.reshape(*x.shape[:-2], -1, repeats, x.shape[-1])
        return by_copy.sum(-2, dtype=jnp.float32).astype(x.dtype)

    def finish(grads: Gradients) -> Gradients:
        return grads._replace(key=summed(grads.key), value=summed(grads.value))

    return answer.then(finish, f"the backward has {repeats} copies of each key/value head")


def _repeats(request: NativeRequest) -> int:
    operands, options = request.operands, request.options
    is_causal = options.left is None and options.right is not None
    is_left_out = "repeated heads" in request.tuning.without
    if not is_causal or is_left_out or not operands.is_static or operands.kv_len < _LEAST_KEYS:
        return 1
    rows = math.prod(operands.batch) / request.site.devices
    vector_bytes = 4 * operands.query.shape[-1] + 2 * operands.features
    if rows * operands.q_len * operands.q_heads * vector_bytes <= _CACHED_BYTES:
        return 1
    if operands.q_len < operands.kv_len or operands.spans is not None:
        return 1
    tiles = rows * operands.kv_heads * operands.kv_len / native.backward_key_tile(shape_of(request))
    if tiles > workers(request):  # The copies then cost as much as they save.
        return 1
    divisors = [x for x in range(1, operands.group + 1) if operands.group % x == 0]
    enough = _TILES_OF_A_WORKER * workers(request)
    return next((x for x in divisors if x * tiles > enough), operands.group)

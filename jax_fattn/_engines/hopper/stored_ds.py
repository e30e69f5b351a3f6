"""A backward of large heads that stores dS, from which XLA makes dquery.

Atomic additions to dquery bound the usual one. Where no pair is hidden, a plain product is faster.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._engines.hopper.forward_tilings import UNIT
from jax_fattn._engines.native.limits import is_sliced
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._problem import Gradients

_TAKEN = {"query", "key", "value", "scale", "precision"}
_LEAST_VECTORS = 256  # Fewer for a key/value head make a poor product.
# Each chunk of keys passes over the queries, so it has at least so many, whatever their bytes.
_LEAST_KEYS, _MOST_CHUNKS = 4096, 16
_USUAL_BYTES, _MOST_BYTES = 256 << 20, 1 << 30


def chunk_keys(request: NativeRequest) -> int:
    """dS is stored for so many keys at a time. It is zero if the usual backward is to run."""
    operands = request.operands
    # float16 may not hold dS.
    is_plain = operands.query.dtype == jnp.bfloat16 and not request.beyond(_TAKEN)
    is_large = is_sliced(request) and operands.q_len * operands.group >= _LEAST_VECTORS
    if not (is_plain and is_large) or "stored dS" in request.tuning.without:
        return 0
    key_bytes = 2 * math.prod(operands.query.shape[:-1])
    chunks = max(operands.kv_len // max(_USUAL_BYTES // key_bytes, _LEAST_KEYS), 1)
    keys = math.ceil(operands.kv_len / (chunks * UNIT)) * UNIT
    return keys if chunks <= _MOST_CHUNKS and keys * key_bytes <= _MOST_BYTES else 0


def backward(
    request: NativeRequest,
    keys: int,
    without_dquery: Callable[[NativeRequest], tuple[Gradients, Array]],
) -> Gradients:
    """`without_dquery` also gives dS, as [*B, K, G, T, keys]."""
    operands, parts = request.operands, []
    key, value, dquery = operands.key, operands.value, None
    for first in range(0, operands.kv_len, keys):
        own_key, own_value = (x[..., first : first + keys, :, :] for x in (key, value))
        grads, ds = without_dquery(
            request.replace(operands=operands._replace(key=own_key, value=own_value))
        )
        share = jnp.einsum(
            "...kgts,...skd->...tkgd", ds, own_key, preferred_element_type=jnp.float32
        )
        dquery = share if dquery is None else dquery + share
        if first + keys < operands.kv_len:  # This keeps XLA to one chunk at a time.
            dquery, key, value = lax.optimization_barrier((dquery, key, value))
        parts.append(grads)
    dkey, dvalue = jax.tree.map(lambda *xs: jnp.concatenate(xs, -3), *(x[1:3] for x in parts))
    assert dquery is not None
    dquery = (dquery * request.options.scale).astype(dkey.dtype).reshape(operands.query.shape)
    return parts[0]._replace(query=dquery, key=dkey, value=dvalue)

"""`attention` with the arguments and the results of `jax.nn.dot_product_attention`."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_fattn._api import arguments
from jax_fattn._api.attention import attention
from jax_fattn._api.bound_options import add_call_options, add_once, place_decoded_token
from jax_fattn._api.over_mesh import attend_in_parallel

# It is finite in jax.nn, so its callers may multiply it by a mask of zeros.
_RESIDUAL_OF_NO_KEY = -0.7 * float(jnp.finfo(jnp.float32).max)


def dot_product_attention(
    bound: dict[str, Any],
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    is_causal: Any = False,
    implementation: Any = None,
    return_residual: Any = False,
    **others: Any,
) -> Any:
    """`bound` has the options of `override`."""
    arguments.choice("implementation", implementation, (None, "xla", "cudnn"))
    is_causal = is_causal is not None and arguments.flag("is_causal", is_causal)
    options = dict(bound)
    compute_dtype, axis, strategy = map(options.pop, ("compute_dtype", "axis_name", "strategy"))
    query, key, value = arguments.query_key_value(query, key, value)
    dtype = query.dtype
    query, key, value = (x.astype(compute_dtype or dtype) for x in (query, key, value))
    if bias is not None and (bias := arguments.as_array("bias", bias)).dtype == bool:
        bias = bias.astype(jnp.float32)
    if mask is not None and (mask := arguments.as_array("mask", mask)).dtype != bool:
        raise ValueError(f"mask must be boolean, with True to attend, but is {mask.dtype}.")

    is_placed = is_causal or any(x is not None for name, x in others.items() if name != "scale")
    has_one_token = min(query.ndim, key.ndim) > 2 and query.shape[-3] == 1 < key.shape[-3]
    if mask is not None and has_one_token and not is_placed:
        place_decoded_token(options, mask, may_be_decoding=True)
    add_call_options(options, bias, mask, is_causal)
    add_once(options, **others)

    if axis is not None:
        options |= {"strategy": strategy, "return_residual": return_residual or None}
        return attend_in_parallel(query, key, value, axis, options).astype(dtype)
    if not return_residual:
        return attention(query, key, value, **options).astype(dtype)
    out, residual = attention(query, key, value, return_residual=True, **options)
    residual = jnp.maximum(lax.stop_gradient(residual), _RESIDUAL_OF_NO_KEY)
    return out.astype(dtype), residual.astype(dtype)

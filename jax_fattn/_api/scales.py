"""Checks `scale` and `descale`, and folds them into the operands."""

import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._api.arguments import as_array, is_traced, multiplier
from jax_fattn._problem import FP8_DTYPES, Operands, accumulator_dtype


def scale(x: Any, operands: Operands) -> tuple[float, Operands]:
    """A positive number for the kernel, and the operands with the rest of the scale."""
    query = operands.query
    if x is None:
        return query.shape[-1] ** -0.5, operands
    if not is_traced(x):
        value = multiplier("scale", x, query.dtype, "Pass a smaller one, or None for D ** -0.5.")
        if _is_negligible(value, query.dtype):
            return 1.0, operands._replace(query=query * 0)
        return abs(value), operands._replace(query=query if value > 0 else -query)
    if (x := as_array("scale", x)).shape != ():
        raise ValueError(f"scale must be a scalar, but has shape {x.shape}.")
    return 1.0, _with_factor_of_query(operands, x)


def _is_negligible(factor: Any, dtype: Any) -> Any:
    """A kernel would round it to zero, and multiply its -inf by that."""
    return abs(factor) < float(jnp.finfo(accumulator_dtype(dtype)).tiny)


def _with_factor_of_query(operands: Operands, factor: Array) -> Operands:
    query, wide = operands.query, accumulator_dtype(operands.query.dtype)
    factor = factor.astype(wide)
    # The query takes only the sign, which carries the whole gradient. More would change how it is
    # rounded, even in float32, whose products take TF32.
    size = lax.stop_gradient(jnp.where(_is_negligible(factor, wide), 1, abs(factor)))
    if query.dtype == jnp.float16:
        # And a tiny factor's power of two, or that gradient would underflow on its way.
        fraction, exponent = jnp.frexp(size)
        size = jnp.where(exponent < -5, fraction / 32, size)
    rows = (1,) * len(operands.batch) if operands.page_table is None else operands.sequences
    earlier = jnp.ones((*rows, 1, 1, 1), wide) if operands.scales is None else operands.scales
    query = (query.astype(wide) * (factor / size)).astype(query.dtype)
    return operands._replace(query=query, scales=earlier * size)


def with_descale(operands: Operands, x: Any) -> Operands:
    dtype, kv_heads = operands.key.dtype, operands.kv_heads
    if dtype not in FP8_DTYPES:
        if x is not None:
            raise ValueError(f"descale is for FP8 inputs, but they are {dtype}. Leave it out.")
        return operands
    x = (1.0, 1.0, 1.0) if x is None else x
    given = list(x) if isinstance(x, list | tuple) or np.ndim(x) == 1 else []
    is_cache = operands.query.dtype != dtype
    arrays = [as_array("descale", factor) for factor in given]
    if len(given) != 3 or not all(
        factor.size == 1 or (is_cache and i > 0 and factor.shape == (kv_heads,))
        for i, factor in enumerate(arrays)
    ):
        hint = f" The last two may each be [{kv_heads}], one for each key/value head." * is_cache
        raise ValueError(
            f"descale must be three scalars, for query, key and value, but is {x!r:.60}.{hint}"
        )
    if any(jnp.issubdtype(factor.dtype, jnp.complexfloating) for factor in arrays):
        raise TypeError(f"descale must hold real numbers, but is {x!r:.60}.")
    for factor in given:
        if isinstance(factor, float):
            multiplier("descale", factor, dtype, "Pass the factors that restore the stored values.")
    query, key, value = (jnp.asarray(factor, jnp.float32).reshape(-1) for factor in arrays)
    if not is_cache:
        all_three = jnp.concatenate([query, key, value])
        return operands._replace(descale=jnp.broadcast_to(all_three, (*operands.batch, 3)))
    # In the key's factor, the query's could take a widened key out of float16's range.
    if not (isinstance(given[0], numbers.Real) and given[0] == 1):
        operands = _with_factor_of_query(operands, query[0])
    by_head = jnp.stack(jnp.broadcast_arrays(key, value), -1)[:, None]
    shape = (*operands.sequences, kv_heads, operands.q_heads // max(kv_heads, 1), 2)
    factors = jnp.broadcast_to(by_head, shape).reshape(*operands.sequences, operands.q_heads, 2)
    return operands._replace(cache_factors=factors)

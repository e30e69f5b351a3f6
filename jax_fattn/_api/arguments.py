"""Checks the arguments that users pass, and gives each its canonical form."""

import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._api import pitfalls
from jax_fattn._problem import FP8_DTYPES, Operands, accumulator_dtype
from jax_fattn._problem.varying import varying_axes
from jax_fattn._problem.visibility import search_rows
from jax_fattn._transforms.meshes import spec_of, without_types

_INPUT_DTYPES = (*map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")), *FP8_DTYPES)
_INT32_MAX = 2**31 - 1


def is_traced(x: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))


def is_readable(x: Any) -> bool:
    """Whether this process can look at the values now."""
    return not is_traced(x) and getattr(x, "is_fully_addressable", True)


def as_array(name: str, x: Any) -> Any:
    """A JAX array as it is; anything else as NumPy, which keeps 64-bit values whole."""
    if isinstance(x, jax.Array):
        return x
    try:
        has_jax_parts = is_traced(x) or hasattr(x, "__jax_array__")
        array = jnp.asarray(x) if has_jax_parts else np.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, and {type(x).__name__} is not one.") from error
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers, but is {x!r:.60}.")
    return array


def flag(name: str, x: Any) -> bool:
    if is_traced(x):
        raise TypeError(f"{name} must be known while tracing. Make it a static argument of jit.")
    if np.ndim(x) != 0 or np.asarray(x).item() not in (False, True):
        raise TypeError(f"{name} must be True or False, but is {x!r:.60}.")
    return bool(x)


def number(name: str, x: Any) -> float:
    if is_traced(x):
        raise TypeError(f"{name} must be known while tracing. Make it a static argument of jit.")
    is_scalar = isinstance(x, numbers.Real) or getattr(x, "shape", None) == ()
    if not is_scalar or isinstance(x, bool):
        raise TypeError(f"{name} must be a number, but is {x!r:.60}.")
    try:
        value = float(x)
    except OverflowError:
        value = math.inf
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, but is {value}.")
    return value


def multiplier(name: str, x: Any, dtype: Any, remedy: str) -> float:
    """A number by which values of `dtype` are multiplied, in their accumulator."""
    wide = accumulator_dtype(dtype)
    if abs(value := number(name, x)) > float(jnp.finfo(wide).max):
        raise ValueError(f"{name} is {value:g}, which is too large for {wide}. {remedy}")
    return value


def whole_number(name: str, x: Any) -> int:
    if is_traced(x):
        raise TypeError(f"{name} must be known while tracing. Make it a static argument of jit.")
    if isinstance(x, bool | np.bool_) or not hasattr(x, "__index__"):
        raise TypeError(f"{name} must be an integer, but is {x!r:.60}.")
    try:
        return operator.index(x)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {x!r:.60}.") from None


def choice(name: str, x: Any, allowed: tuple[str | None, ...]) -> Any:
    if not (x is None or isinstance(x, str)) or x not in allowed:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, allowed))}, but is {x!r:.60}."
        )
    return x


def window_sides(x: Any) -> list[Any]:
    """`None` leaves a side open."""
    is_sequence = isinstance(x, list | tuple)
    sides = list(x) if is_sequence or np.ndim(x) == 1 else [x, x]
    # An array of [2, 1, 1, 1] could be a pair, or one window for each of two rows.
    if len(sides) != 2 or not (is_sequence or np.ndim(x) <= 1):
        raise ValueError(
            f"local_window_size must be an integer or a pair (left, right), but is {x!r:.60}."
        )
    return sides


def is_window_data(x: Any) -> bool:
    """Whether the device reads it: it is traced, or a side is an array."""
    return is_traced(x) or any(isinstance(s, list | tuple) or np.ndim(s) for s in window_sides(x))


def window(x: Any) -> tuple[int | None, int | None]:
    name, sides = "local_window_size", window_sides(x)
    # No sequence is as long as this bound, and positions beside it cannot overflow int32.
    bound = 2**30
    left, right = (
        None if s is None else max(-bound, min(whole_number(name, s), bound)) for s in sides
    )
    pitfalls.check_window(left, right)
    return left, right


def query_key_value(
    query: Any,
    key: Any,
    value: Any,
    names: tuple[str, str, str] = ("query", "key", "value"),
    takes_fp8_cache: bool = False,
) -> tuple[Array, Array, Array]:
    """Checks types, and the heads and features of arrays that end in [tokens, heads, features]."""
    arrays = [jnp.asarray(as_array(n, x)) for n, x in zip(names, (query, key, value), strict=True)]
    query, key, value = arrays
    shapes = ", ".join(f"{name} {x.shape}" for name, x in zip(names, arrays, strict=True))
    _check_dtypes(dict(zip(names, (x.dtype for x in arrays), strict=True)), takes_fp8_cache)
    if min(x.ndim for x in arrays) < 2:
        raise ValueError(f"The inputs must end in [tokens, heads, head size], but are {shapes}.")
    if key.shape[:-1] != value.shape[:-1]:
        raise ValueError(
            f"{names[1]} and {names[2]} may differ only in head size, but are {shapes}."
        )
    if query.shape[-1] != key.shape[-1] or 0 in (key.shape[-1], value.shape[-1]):
        raise ValueError(f"query and {names[1]} need one head size, and none may be 0: {shapes}.")
    q_heads, kv_heads = query.shape[-2], key.shape[-2]
    if q_heads != kv_heads and (kv_heads == 0 or q_heads % kv_heads != 0):
        raise ValueError(
            f"query has {q_heads} heads, which must be a multiple of {names[1]}'s {kv_heads}: "
            f"{shapes}. The layout is [batch, tokens, heads, head size]; if yours has heads before "
            "tokens, apply swapaxes(-3, -2)."
        )
    return query, key, value


def query_key_shared_value(
    query: Any,
    key: Any,
    value: Any,
    value_head_size: Any,
    names: tuple[str, str, str] = ("query", "key", "value"),
    takes_fp8_cache: bool = False,
) -> tuple[Array, Array, Array, int | None]:
    """As `query_key_value`. The keys stand in for values that are a part of them."""
    if (value is None) == (value_head_size is None):
        raise ValueError(
            f"Pass either {names[2]}, or None for it and value_head_size: how many of a key's "
            "first entries are its value."
        )
    value = key if value is None else value
    query, key, value = query_key_value(query, key, value, names, takes_fp8_cache)
    if value_head_size is None:
        return query, key, value, None
    if not 1 <= (size := whole_number("value_head_size", value_head_size)) <= key.shape[-1]:
        raise ValueError(
            f"value_head_size is {size}, but must be from 1 to the head size of {names[1]}, "
            f"{key.shape[-1]}."
        )
    return query, key, value, size


def _check_dtypes(dtypes: dict[str, Any], takes_fp8_cache: bool) -> None:
    query, key, value = dtypes.values()
    for name, dtype in dtypes.items():
        if dtype in _INPUT_DTYPES:
            continue
        if takes_fp8_cache and query in _INPUT_DTYPES:
            raise TypeError(
                f"{name} has dtype {dtype}, which no kernel reads. Store a quantized cache as "
                f"float8_e4m3fn and pass its factors as descale, or dequantize it to {query} first."
            )
        allowed = ", ".join(map(str, _INPUT_DTYPES))
        raise TypeError(f"{name} has dtype {dtype}. Cast the inputs to one of {allowed}.")
    if query == key == value:
        return
    given = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
    if not any(dtype in FP8_DTYPES for dtype in (query, key, value)):
        hint = "Cast them to the same one."
        if jnp.float32 in (query, key, value) and min(x.itemsize for x in dtypes.values()) == 2:
            hint = (
                "A float32 rotary embedding or norm often promotes some of them: cast those back."
            )
        raise TypeError(f"The inputs must have one dtype, but {given}. {hint}")
    if not takes_fp8_cache or key != value or key not in FP8_DTYPES:
        hint = " Only a cache may differ, with key and value in one FP8 dtype." * takes_fp8_cache
        raise TypeError(
            f"The inputs must have one dtype, but {given}.{hint or ' Cast them to bfloat16.'}"
        )
    if query not in (jnp.bfloat16, jnp.float16):
        raise TypeError(f"An FP8 cache needs a bfloat16 or float16 query, but {given}.")


def refuse_fp8(function: str, query: Array) -> None:
    if query.dtype in FP8_DTYPES:
        raise TypeError(f"{function} takes no FP8 query ({query.dtype}). Cast it to bfloat16.")


def quantization(x: Any, dtype: Any) -> str | None:
    name = choice("quantization", x, (None, "int8", "int8_fp8"))
    if name is not None and dtype.itemsize != 2:
        remedy = "Leave it out" if dtype in FP8_DTYPES else "Cast query, key and value to bfloat16"
        raise TypeError(f"quantization is for bfloat16 and float16, but key is {dtype}. {remedy}.")
    return name


def fit_rank(name: str, x: Any, shape: tuple[int, ...], meaning: str) -> Any:
    """Gives `x` the rank of `shape`, to which it must broadcast."""
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    spare, own = padded[: len(padded) - len(shape)], padded[len(padded) - len(shape) :]
    if any(n != 1 for n in spare) or any(n not in (1, m) for n, m in zip(own, shape, strict=True)):
        hint = _hint_for_logits(name, x.shape, shape) if name in ("bias", "mask") else ""
        raise ValueError(
            f"{name} has shape {x.shape}, but must broadcast to {meaning} = {shape}.{hint}"
        )
    if name in ("bias", "mask", "block_mask"):
        pitfalls.check_broadcast(name, x.shape, shape)
    return x.reshape(own)


def _hint_for_logits(name: str, shape: tuple[int, ...], logits_shape: tuple[int, ...]) -> str:
    if shape[-2:] == logits_shape[-3:-2] * 2 and shape[-2:] != logits_shape[-2:]:
        return " If the inputs have heads before tokens, apply swapaxes(-3, -2) to them."
    index = pitfalls.missing_axes(shape, logits_shape)
    if index and len(shape) == len(logits_shape) - 1:
        return f" If it is [*batch, queries, keys], add an axis for the heads: {name}{index}."
    return " One value for each key of each row has the shape [batch, 1, 1, keys]."


def bias(x: Any, logits_shape: tuple[int, ...]) -> Array:
    x = as_array("bias", x)
    if x.dtype == bool or jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(
            f"bias must hold real numbers, but is {x.dtype}. It is the fourth argument: pass a "
            "boolean array as mask=."
        )
    x = jnp.asarray(fit_rank("bias", x, logits_shape, "[*batch, heads, queries, keys]"))
    is_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
    return x if is_float else x.astype(jnp.float32)


def mask(x: Any, logits_shape: tuple[int, ...]) -> Any:
    x = as_array("mask", x)
    if x.dtype != bool:
        raise TypeError(
            f"mask must be boolean, with True to attend, but is {x.dtype}. For zeros and ones, as "
            "flax makes, pass mask != 0. If it is added to the logits, pass it as bias=."
        )
    with jax.ensure_compile_time_eval():  # A constant stays one, and its structure can be read.
        return fit_rank("mask", x, logits_shape, "[*batch, heads, queries, keys]")


def integers(name: str, x: Any) -> Any:
    x = as_array(name, x)
    if x.size == 0:
        return x.astype(np.int32)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, but is {x.dtype}. Cast it to int32.")
    return x


def saturate_to_int32(x: Any) -> Array:
    """Values that do not fit stop at the ends of the range, rather than wrap around."""
    if not np.can_cast(x.dtype, np.int32):
        lowest = max(np.iinfo(x.dtype).min, -_INT32_MAX)
        x = x.clip(x.dtype.type(lowest), x.dtype.type(_INT32_MAX))
    return jnp.asarray(x.astype(np.int32))


def lengths(name: str, x: Any, batch: tuple[int, ...]) -> Array | None:
    if x is None:
        return None
    return broadcast(saturate_to_int32(fit_rank(name, integers(name, x), batch, "[*batch]")), batch)


def broadcast(x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else jnp.broadcast_to(x, shape)


def narrow_ids(x: Any) -> Array:
    """Wide ids are replaced by their rank in the row, since cutting bits could make two equal."""
    if np.can_cast(x.dtype, np.int32):
        return jnp.asarray(x.astype(np.int32))
    if isinstance(x, np.ndarray):
        rank = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        return jnp.asarray(np.where(x < 0, -1, rank).astype(np.int32))
    (ranks,) = without_types(lambda x: [search_rows(jnp.sort(x), x, "left")], [spec_of(x)])(x)
    return jnp.where(x < 0, -1, ranks)


def sinks(x: Any, heads: int) -> Array | None:
    if x is None:
        return None
    x = jnp.asarray(as_array("sinks", x))
    if x.shape != (heads,):
        raise ValueError(
            f"sinks has shape {x.shape}, but must be ({heads},): one for each query head."
        )
    if x.dtype == bool or jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"sinks must hold real numbers, but is {x.dtype}.")
    return x.astype(accumulator_dtype(x.dtype))


def slopes(x: Any, operands: Operands) -> Array:
    x = as_array("alibi_slopes", x)
    if x.dtype == bool or jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"alibi_slopes must hold real numbers, but is {x.dtype}.")
    shape = (*operands.sequences, operands.q_heads)
    if x.shape[-1:] != shape[-1:]:
        raise ValueError(
            f"alibi_slopes has shape {x.shape}, but must be {shape[-1:]} or {shape}: one for each "
            "query head."
        )
    x = jnp.asarray(fit_rank("alibi_slopes", x, shape, "[*batch, heads]"), jnp.float32)
    x = x if operands.page_table is None else broadcast(x, shape)
    return x[..., None, None]


def boundaries(name: str, x: Any, total: int, what: str) -> Array:
    x = integers(name, x)
    if x.ndim != 1 or x.shape == (0,):
        raise ValueError(f"{name} must have shape [sequences + 1], but has {x.shape}.")
    if is_readable(x):
        given = np.asarray(x)
        if given[0] != 0 or np.any(given[1:] < given[:-1]):
            raise ValueError(
                f"{name} must start at 0 and never fall, but is {given}. Make it from lengths "
                "with numpy.cumsum([0, *lengths])."
            )
        if isinstance(total, int) and given[-1] > total:
            raise ValueError(f"{name} ends at {given[-1]}, but there are only {total} {what}.")
    return lax.cummax(jnp.clip(saturate_to_int32(x), 0, total))


def dropout_rate(x: Any) -> float:
    if not 0 <= (rate := number("dropout_rate", x)) < 1:
        raise ValueError(f"dropout_rate must be at least 0 and less than 1, but is {rate}.")
    return rate


def dropout_seeds(rng: Any, query: Array, is_shared: bool) -> Array:
    """A seed for each row and head."""
    if rng is None:
        raise ValueError("dropout_rate is not 0, so dropout_rng is needed: pass a JAX random key.")
    key = as_array("dropout_rng", rng)
    if key.dtype == np.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(jnp.asarray(key))
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.shape != ():
        raise TypeError(
            f"dropout_rng must be one JAX random key, such as jax.random.key(0), but is "
            f"{key.dtype} of shape {key.shape}."
        )
    shape = (*query.shape[:-3], query.shape[-2], 2)
    if is_shared:
        return jnp.broadcast_to(jax.random.bits(key, (2,), jnp.uint32), shape)
    # Inside shard_map, shards with the same key still get masks of their own.
    for axis in sorted(varying_axes(query), key=str):
        key = jax.random.fold_in(key, lax.axis_index(axis))
    return jax.random.bits(key, shape, jnp.uint32)

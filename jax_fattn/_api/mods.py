"""Traces `score_mod` and `mask_mod`, and says what their indices are in a call."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P

from jax_fattn._problem import Operands, Options
from jax_fattn._problem.mods.graph import INDICES, LOGIT, Node, literal
from jax_fattn._problem.mods.hoisting import Indices, hoisted
from jax_fattn._problem.mods.mod import Mod
from jax_fattn._problem.mods.reading import Reader
from jax_fattn._problem.visibility import clamped_lengths, sequence_of_each, visible_keys
from jax_fattn._transforms.meshes import spec_of

_ARGUMENTS = {"score_mod": (LOGIT, *INDICES), "mask_mod": INDICES}
_EXPECTED = {
    "score_mod": "score_mod(logit, batch, head, query, key) must give one float",
    "mask_mod": "mask_mod(batch, head, query, key) must give one bool, which is True to attend",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReadFunction:
    """It may stand for a function, and pass into a `shard_map` with the arrays that it reads."""

    graph: Node = dataclasses.field(metadata={"static": True})
    captured: list[Any]


def with_mods(
    operands: Operands,
    options: Options,
    score_mod: Any,
    mask_mod: Any,
    is_self_attention: bool,
    ranks: int,
) -> tuple[Operands, Options]:
    """The tokens are split over so many `ranks`, and each gets the terms of them all."""
    if score_mod is None and mask_mod is None:
        return operands, options
    indices = _indices(operands, options.bottom_right, is_self_attention, ranks)
    reader = Reader(indices.by_token, keeps_rules=True)
    score = None if score_mod is None else read_function("score_mod", score_mod, reader)
    mask = None if mask_mod is None else read_function("mask_mod", mask_mod, reader)
    if operands.is_empty:
        return operands, options
    has_spans = operands.spans is not None
    if mask and (operands.page_table is not None or (has_spans and operands.slopes is not None)):
        shown, hidden = score.graph if score else LOGIT, literal(-np.inf, np.float32)
        graph = reader.apply(jax.lax.select, mask.graph, shown, hidden)
        score, mask = ReadFunction(graph, reader.captured), None

    def mod_of(function: ReadFunction) -> Mod:
        # Types that name a mesh's axes give no rule for a gather.
        arrays = jax.tree.map(
            lambda x: jax.sharding.reshard(x, P()) if any(spec_of(x)) else x,
            (function.captured, indices),
        )
        return hoisted(function.graph, options.reproducible, *arrays)

    operands = operands._replace(
        score_mod=mod_of(score) if score else None,
        mask_mod=mod_of(jax.lax.stop_gradient(mask)) if mask else None,
    )
    return _with_spans_as_ranges(operands, options) if mask and has_spans else (operands, options)


def read_function(name: str, function: Any, reader: Reader | None = None) -> ReadFunction:
    if isinstance(function, ReadFunction):
        return function
    jaxpr, reader = _traced(name, function), reader or Reader(keeps_rules=True)
    reader = reader if name == "score_mod" else reader.without_rules()
    try:
        return ReadFunction(reader.read(jaxpr, _ARGUMENTS[name], captures=True)[0], reader.captured)
    except (jax.errors.TracerArrayConversionError, jax.errors.UnexpectedTracerError) as error:
        raise TypeError(
            f"In {name}, a derivative rule closes over a traced value. Pass that value to the "
            "custom_jvp or custom_vjp function as an argument."
        ) from error


def _traced(name: str, function: Any) -> Any:
    args, expected = _ARGUMENTS[name], _EXPECTED[name]
    if not callable(function):
        instead = name.replace("score", "bias").removesuffix("_mod")
        raise TypeError(
            f"{name} must be a function, but is {type(function).__name__}. {expected}. Pass an "
            f"array as {instead}."
        )

    def checked(*scalars: Array) -> Array:
        result = function(*scalars)
        if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(f"{expected}, but gave {type(result).__name__}.")
        x = jnp.asarray(result)
        is_number = any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer))
        if x.shape or not (is_number if name == "score_mod" else x.dtype == bool):
            raise TypeError(f"{expected}, but gave {x.dtype} of shape {x.shape}.")
        return x.astype(jnp.float32) if is_number else x

    try:
        return jax.make_jaxpr(checked)(*(jax.ShapeDtypeStruct((), x.dtype) for x in args))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            f"{name} is traced, so it cannot use its arguments as Python numbers. Use jnp.where, "
            "& and | in place of if, and and or, and index only JAX arrays, as jnp.asarray makes."
        ) from error
    except TypeError as error:
        if _takes(function, len(args)):
            raise
        raise TypeError(f"{expected}, but cannot be called so: {error}") from error
    except Exception as error:
        if jax.sharding.get_abstract_mesh().explicit_axes:
            error.add_note(
                f"This arose in {name}. On an explicit mesh, index a sharded array as "
                "jax.sharding.reshard(x, jax.P())[...]."
            )
        raise


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _indices(
    operands: Operands, is_bottom_right: bool, is_self_attention: bool, ranks: int
) -> Indices:
    rows = jnp.arange(math.prod(operands.sequences), dtype=jnp.int32)
    rows = rows.reshape(*operands.sequences, 1, 1)
    sizes = ranks * operands.q_len, ranks * operands.kv_len, operands.q_heads
    if operands.spans is None:
        q_length, kv_length = clamped_lengths(operands)
        is_even = operands.q_len == operands.kv_len and not operands.has_lengths
        shift = (kv_length - q_length)[..., None]
        if operands.page_table is None:
            return Indices(*sizes, rows, shift=shift if is_bottom_right and not is_even else None)
        position = jnp.arange(operands.q_len, dtype=jnp.int32)[None, None] + shift
        return Indices(*sizes, rows, position, has_diagonals=False)

    q_start, q_length, k_start, kv_length = jnp.unstack(operands.spans.reshape(-1, 4), axis=-1)

    def of_tokens(count: int, starts: Array, lengths: Array, shifts: Array) -> list[Array]:
        tokens = jnp.arange(count, dtype=jnp.int32)
        sequence = sequence_of_each(starts, tokens)
        index = tokens - starts[sequence]
        index = jnp.where((index >= 0) & (index < lengths[sequence]), index + shifts[sequence], 0)
        return [x.reshape(*operands.batch, 1, count) for x in (sequence, index)]

    shifts = (kv_length - q_length) * is_bottom_right
    batch, query = of_tokens(operands.q_len, q_start, q_length, shifts)
    if operands.page_table is not None:
        return Indices(
            *sizes, batch, query, key_batch=rows, sequences=len(q_start), has_diagonals=False
        )
    key_batch, key = of_tokens(operands.kv_len, k_start, kv_length, 0 * shifts)
    return Indices(
        *sizes, batch, query, key, key_batch, len(q_start), has_diagonals=is_self_attention
    )


def _with_spans_as_ranges(operands: Operands, options: Options) -> tuple[Operands, Options]:
    """Then the row has tiles, which a mask can hide."""
    assert operands.spans is not None
    first, last = visible_keys(operands, options)
    ranges = jnp.stack([first, last + 1], -1).clip(0, operands.kv_len)[None]
    q_start, q_length, k_start, kv_length = operands.spans[-1]
    operands = operands._replace(
        spans=None, key_ranges=ranges, q_lengths=q_start + q_length, kv_lengths=k_start + kv_length
    )
    return operands, options.replace(left=None, right=None, bottom_right=False)

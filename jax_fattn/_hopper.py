"""When our own Hopper backward runs in place of cuDNN's. docs/hopper-backward.md has the sweep."""

import math

from jax_fattn._facts import Facts
from jax_fattn._hardware import Hardware
from jax_fattn._problem import Operands, Options

_KEY_TILE = 128
_MAX_COUNT, _MAX_SPANS = 2**28, 2**16  # As in the native code.


def runs_backward(
    operands: Operands, options: Options, facts: Facts, hardware: Hardware, devices: int
) -> bool:
    """`facts` are those of a backward that cuDNN accepts, which stays the handler's fallback."""
    is_static = all(isinstance(n, int) for n in operands.query.shape + operands.key.shape)
    return (
        options.implementation is None
        and hardware.arch in (90, None)
        and is_static
        and _supports(facts)
        and (not facts.segment_ids or _takes_ids(operands, facts, hardware))
        and _is_faster(operands, facts, devices)
    )


def _supports(f: Facts) -> bool:
    extras = (f.mask, f.soft_cap, f.dropout, f.reproducible)
    return (
        f.qk_dim == f.v_dim and f.qk_dim in (64, 128) and f.bias_dtype is None and not any(extras)
    )


def _takes_ids(operands: Operands, f: Facts, hardware: Hardware) -> bool:
    """Only beside spans. cuDNN cannot take both, so the handler must not need its fallback."""
    if operands.spans is None or hardware.arch is None or f.head_parts > 1:
        return False
    rows, spans = math.prod(operands.batch), operands.spans.shape[-2]
    items = f.q_heads * (f.kv_len // _KEY_TILE + spans)
    return rows * spans <= _MAX_SPANS and rows * max(f.kv_len, items) <= _MAX_COUNT


def _is_faster(operands: Operands, f: Facts, devices: int) -> bool:
    """A multiprocessor takes a tile of keys for a whole group of heads, so tiles must be many."""
    if operands.has_lengths and f.kv_len > 3072:
        return False  # Long rows are few, and their lengths leave too few tiles, too unequal.
    tiles = math.prod(operands.batch) * operands.kv_heads * f.kv_len / _KEY_TILE / devices
    return f.q_len == f.kv_len >= _KEY_TILE and tiles >= (256 if f.group <= 4 else 512)

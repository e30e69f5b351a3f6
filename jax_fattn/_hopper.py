"""When our own Hopper backward runs in place of cuDNN's. docs/hopper-backward.md has the sweep."""

import math

from jax_fattn import _native
from jax_fattn._facts import Facts
from jax_fattn._hardware import Hardware
from jax_fattn._problem import Operands, Options

_KEY_TILE = 128


def is_allowed(options: Options, hardware: Hardware) -> bool:
    return options.implementation is None and hardware.arch in (90, None)


def runs_backward(
    operands: Operands, options: Options, facts: Facts, hardware: Hardware, devices: int
) -> bool:
    """`facts` are those of a backward that cuDNN accepts, which stays the handler's fallback."""
    is_static = all(isinstance(n, int) for x in operands if x is not None for n in x.shape)
    return (
        is_allowed(options, hardware)
        and is_static
        and _supports(facts)
        and _fits(operands, facts, hardware, devices)
        and _is_faster(operands, facts, devices)
    )


def workspace_bytes(operands: Operands, f: Facts, devices: int = 1) -> int | None:
    """None for sizes that the kernel does not take."""
    rows = -(-math.prod(operands.batch) // devices)
    spans = 0 if operands.spans is None else operands.spans.shape[-2]
    sizes = (rows, f.q_len, f.kv_len, operands.q_heads // f.group, f.group, f.qk_dim, spans)
    return _native.hopper_workspace_bytes(*sizes, operands.has_lengths, f.segment_ids)


def _supports(f: Facts) -> bool:
    extras = (f.mask, f.soft_cap, f.dropout, f.reproducible)
    return f.qk_dim == f.v_dim and f.bias_dtype is None and not any(extras)


def _fits(operands: Operands, f: Facts, hardware: Hardware, devices: int) -> bool:
    if not f.segment_ids:
        return workspace_bytes(operands, f, devices) is not None
    # cuDNN cannot take ids beside spans, so the handler must not need its fallback, however the
    # call is sharded and wherever it is loaded.
    is_certain = hardware.arch is not None and f.head_parts == 1
    return is_certain and workspace_bytes(operands, f) is not None


def _is_faster(operands: Operands, f: Facts, devices: int) -> bool:
    """Each multiprocessor needs a few items: tiles of keys, or parts of the long ones."""
    tiles = math.prod(operands.batch) * operands.kv_heads * f.kv_len / _KEY_TILE / devices
    parts = min(max(f.q_len // 1024, 1), f.group)
    return f.q_len == f.kv_len >= _KEY_TILE and tiles * parts >= 256

"""A bias, ALiBi and dropout as our kernels get them."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._engines.hopper.masks import Arguments, differs_within_group
from jax_fattn._engines.plan import Request
from jax_fattn._ffi.layouts import Layouts
from jax_fattn._problem import Operands, Options, resize
from jax_fattn._problem.mask_forms import KEY_ALIGNMENT, aligned_keys, with_mask_as_bits

TERMS = {
    "bias",
    "kept_keys",
    "slopes",
    "scales",
    "counts_from_end",
    "seeds",
    "dropout_rate",
    "shared_dropout",
}

# So far below MASKING_BIAS that it can only be meant to hide a key.
_HIDING_BIAS = -1e8
_BLOCK = 64
# Skipping takes a pass over the bias and a list of jobs. That pays early for what is likely to be a
# mask, and otherwise only in long rows whose bias serves so many features for each entry.
_KEYS_OF_A_MASK, _KEYS_OF_ANY_BIAS, _FEATURES_OF_ANY_BIAS = 512, 2048, 2048


class Kinds(NamedTuple):
    """As in xla_ffi/launch/terms.h."""

    bias: str = "none"
    bias_has_lines: bool = False
    has_kept_keys: bool = False
    has_slopes: bool = False
    has_dropout: bool = False
    has_scales: bool = False

    @classmethod
    def of(cls, operands: Operands) -> "Kinds":
        others = (
            x is not None
            for x in (operands.kept_keys, operands.slopes, operands.seeds, operands.scales)
        )
        if (bias := operands.bias) is None:
            return cls("none", False, *others)
        return cls(
            bias.dtype.name if bias.itemsize == 2 else "float32", bias.shape[-2] > 1, *others
        )

    @property
    def bias_bytes(self) -> int:
        return {"none": 0, "float32": 4}.get(self.bias, 2)


def with_masks_for_terms(request: Request) -> Request:
    """An equal problem whose masks suit its terms, and hide the blocks that its bias hides."""
    operands, options = request.operands, request.options
    has_bias = operands.bias is not None
    # A row's runs of ids start anywhere, and have lengths of their own.
    if has_bias or options.counts_from_end:
        operands = operands._replace(kv_segment_ids=operands.key_ids)
    if not has_bias or not operands.is_static:
        return request.replace(operands=operands)

    shown = [x] if (x := _unhidden(request)) is not None else []
    mask = operands.mask
    if mask is not None and mask.shape[-2] == 1 and not differs_within_group(operands):
        operands = operands._replace(mask=None, kept_keys=with_mask_as_bits(operands).mask_bits)
        shown += [mask] if shown or operands.kv_len >= _KEYS_OF_ANY_BIAS else []
    if shown and operands.block_mask is None:
        operands = operands._replace(
            block_mask=functools.reduce(jnp.logical_and, map(_any_in_blocks, shown))
        )
        options = options.replace(block_size=(_BLOCK, _BLOCK))
    return request.replace(operands=operands, options=options)


def _unhidden(request: Request) -> Array | None:
    """Where a bias hides nothing, if it is worth a look. One for each head is seldom a mask."""
    operands, bias = request.operands, request.operands.bias
    assert bias is not None
    pairs = math.prod(operands.query.shape[:-1]) * operands.kv_len
    features = operands.query.shape[-1] + operands.value.shape[-1]
    is_cheap = pairs * features >= _FEATURES_OF_ANY_BIAS * bias.size
    least = _KEYS_OF_A_MASK if bias.shape[-3] == 1 else _KEYS_OF_ANY_BIAS if is_cheap else math.inf
    if operands.kv_len < least or request.options.return_max_logits:
        return None
    return ~(bias.astype(jnp.float32) <= _HIDING_BIAS)  # NaN hides nothing.


def _any_in_blocks(x: Array) -> Array:
    *leading, queries, keys = x.shape
    rows = 1 if queries == 1 else _BLOCK
    x = resize(resize(x, -2, queries + -queries % rows), -1, keys + -keys % _BLOCK)
    x = x.reshape(*leading, -1, rows, x.shape[-1] // _BLOCK, _BLOCK)
    return x.any((-3, -1))


def term_arguments(layouts: Layouts, options: Options) -> Arguments:
    operands, kinds = layouts.operands, Kinds.of(layouts.operands)
    arrays = {"kept_keys": operands.kept_keys}
    if (bias := operands.bias) is not None:
        bias = lax.convert_element_type(bias, kinds.bias)
        arrays["bias"] = resize(bias, -1, aligned_keys(operands.kv_len))
    named = [(name, layouts.like_logits(x)) for name, x in arrays.items() if x is not None]
    attributes: dict[str, Any] = {
        "bias_dtype": kinds.bias,
        "bias_has_lines": kinds.bias_has_lines,
        "counts_from_end": options.counts_from_end,
        "dropout_rate": np.float64(options.dropout_rate),
    }
    return Arguments(named + layouts.head_values(), attributes)


def rewrites(operands: Operands) -> tuple[str, ...]:
    is_padded = operands.bias is not None and operands.kv_len % KEY_ALIGNMENT != 0
    return (f"the bias's keys are padded to a multiple of {KEY_ALIGNMENT}",) * is_padded

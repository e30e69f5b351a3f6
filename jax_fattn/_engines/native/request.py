"""A request as our own kernels take it: its masks suit its bias, and hide what that hides."""

import dataclasses
import functools
import math

import jax.numpy as jnp
from jax import Array

from jax_fattn._engines.native.masks import differs_within_group
from jax_fattn._engines.plan import Request
from jax_fattn._problem import resize
from jax_fattn._problem.mask_forms import index_along, spelled_out, with_mask_as_bits
from jax_fattn._problem.precision import EXACT, precision_names
from jax_fattn._problem.visibility import clamped_lengths, is_banded, visible_keys

LONG_CACHE = 2048  # From so many keys on, a few queries gain by splitting them.
_USUAL_ROWS = 8
# This is so far below MASKING_BIAS that it can only be meant to hide a key.
_HIDING_BIAS = -1e8
_BLOCK = 64
# Skipping takes a pass over the bias and a list of jobs. That pays early for what is likely to be a
# mask, and otherwise only in long rows whose bias serves so many features for each entry.
_KEYS_OF_A_MASK, _KEYS_OF_ANY_BIAS, _FEATURES_OF_ANY_BIAS = 512, 2048, 2048


@dataclasses.dataclass(frozen=True)
class NativeRequest(Request):
    kept_keys: Array | None = None  # These bits of a key mask are applied to the bias.

    @property
    def is_masked(self) -> bool:
        """Whether it has a mask in any form, or segment ids."""
        operands = self.operands
        return operands.has_any_mask or any(
            x is not None for x in (self.kept_keys, operands.segment_ids)
        )

    @property
    def ptx(self) -> int | None:
        return None if self.hardware is None else self.hardware.ptx

    @property
    def rows_on_a_device(self) -> float:
        """A choice by them decides a row's last bits, which reproducible=True keeps alike."""
        if self.options.reproducible:
            return _USUAL_ROWS
        return math.prod(self.operands.batch) / self.site.devices

    @property
    def rows_to_fill_with(self) -> float:
        """Keys are split as for so many. A few queries can afford the splits of a lone row."""
        has_few_queries = _USUAL_ROWS * self.operands.q_len <= self.operands.kv_len
        return 1 if self.options.reproducible and has_few_queries else self.rows_on_a_device


def is_exact(request: Request) -> bool:
    """Whether a product of float32 takes three of TF32."""
    return request.is_wide and bool(precision_names(request.options.precision) & EXACT)


def has_wgmma(request: Request) -> bool:
    is_allowed = request.options.implementation != "portable"
    return is_allowed and request.is_on_hopper and not request.is_wide


def for_our_kernels(given: Request) -> NativeRequest:
    request, operands, options = NativeRequest(**vars(given)), given.operands, given.options
    has_bias = operands.bias is not None
    # A row's runs of ids start anywhere, and have lengths of their own.
    if has_bias or options.counts_from_end:
        operands = operands._replace(kv_segment_ids=operands.key_ids)
    # A score_mod may show what a bias would hide.
    if not has_bias or not operands.is_static or operands.score_mod is not None:
        return request.replace(operands=operands)

    shown = [x] if (x := _unhidden(request)) is not None else []
    mask = operands.mask
    if mask is not None and mask.shape[-2] == 1 and not differs_within_group(operands):
        request = request.replace(kept_keys=with_mask_as_bits(operands).mask_bits)
        operands = operands._replace(mask=None)
        shown += [mask] if shown or operands.kv_len >= _KEYS_OF_ANY_BIAS else []
    if shown and operands.block_mask is None:
        blocks = functools.reduce(jnp.logical_and, map(_any_in_blocks, shown))
        operands = operands._replace(block_mask=blocks)
        options = options.replace(block_size=(_BLOCK, _BLOCK))
    return request.replace(operands=operands, options=options)


def with_one_mask(request: NativeRequest) -> NativeRequest:
    """For a kernel with few pairs, every form of mask and the ids become `mask_bits`."""
    given = request.operands
    forms = given._replace(mask_bits=None, window=None, kv_segment_ids=given.key_ids)
    operands, options = spelled_out(forms, request.options)
    parts = (with_mask_as_bits(operands).mask_bits, given.mask_bits, request.kept_keys)
    bits = [x for x in parts if x is not None]
    operands = operands._replace(
        mask=None,
        mask_bits=functools.reduce(jnp.bitwise_and, bits) if bits else None,
        window=given.window,
    )
    return request.replace(operands=operands, options=options, kept_keys=None)


def with_band_in_mask(request: NativeRequest) -> NativeRequest:
    """The mask then hides the keys past the lengths too. It is an array of pairs."""
    operands, options = request.operands, request.options
    key = index_along(-1, operands.kv_len, operands.query.ndim)
    if is_banded(operands, options):
        first, last = (x[..., None, :, None] for x in visible_keys(operands, options))
        mask = (first <= key) & (key <= last)
    elif operands.kv_lengths is not None:
        mask = key < clamped_lengths(operands)[1][..., None, None]
    else:
        return request
    mask = mask if operands.mask is None else mask & operands.mask
    return request.replace(
        operands=operands._replace(mask=mask, window=None),
        options=options.replace(left=None, right=None, bottom_right=False),
    )


def _unhidden(request: Request) -> Array | None:
    """Shows where a bias hides nothing, if that is worth a look. A head's own is seldom a mask."""
    operands, bias = request.operands, request.operands.bias
    assert bias is not None
    if request.options.reproducible and not request.is_backward:
        return None  # How a masked forward cuts a row depends on the batch.
    pairs = math.prod(operands.query.shape[:-1]) * operands.kv_len
    features = operands.features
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

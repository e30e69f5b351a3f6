"""A mask_mod's cells. Its bounds sort most of them, and a small kernel evaluates it in the rest."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fattn._engines.plan import Request
from jax_fattn._ffi.custom_call import Layout
from jax_fattn._ffi.layouts import Layouts
from jax_fattn._problem import Operands, Options
from jax_fattn._problem.mask_forms import QUERIES_PER_WORD, aligned_keys
from jax_fattn._problem.tiles import Tiles, classify_tiles

_PARTIAL, _FULL = 1, 2  # These are as in xla_ffi/kernels/mask_cells/params.h.


def keeps_bits(request: Request) -> bool:
    """Whether that kernel leaves bits, so that no other needs the function.

    They take no more memory than the inputs do.
    """
    operands = request.operands
    if operands.mask_mod is None or operands.mask is not None or operands.mask_bits is not None:
        return False
    has_heads = operands.mask_mod.has_heads or operands.block_mask is not None
    has_rows = any(math.prod(x.shape[:-3]) > 1 for x in jax.tree.leaves(operands.shareable()))
    has_rows |= operands.has_lengths or operands.segment_ids is not None
    matrices = math.prod(operands.batch) ** has_rows * operands.q_heads**has_heads
    # A mask that the devices share is whole on each.
    size = matrices * operands.q_len * operands.kv_len // 8 * request.site.devices ** (not has_rows)
    return size <= sum(x.nbytes for x in operands[:3]) * request.tuning.bits_over_inputs


def surveyed(
    layouts: Layouts,
    operands: Operands,
    options: Options,
    tile: tuple[int, int],
    with_bits: bool,
    launch: Callable[..., dict[str, Array]],
) -> tuple[Tiles, Array | None]:
    """Both come as `like_logits` shows them, with a device's own copies."""
    others = classify_tiles(operands._replace(mask_mod=None), options, *tile)
    alone = Operands(*operands[:3], mask_mod=operands.mask_mod)
    own = classify_tiles(alone, Options(options.scale), *tile)
    known = jnp.where(others.some, own.some.astype(jnp.uint8) + own.full, 0)
    # Bounds that are alike for all rows may yet come from terms that are not.
    leading = (x.shape[:-2] for x in (known, others.full, *jax.tree.leaves(operands.mask_mod)))
    *rows, heads = jnp.broadcast_shapes(*leading)
    shape = (*(operands.batch if math.prod(rows) > 1 else rows), heads, *known.shape[-2:])
    (known, order), (are_others_full, _) = (
        layouts.like_logits(jnp.broadcast_to(x, shape)) for x in (known, others.full)
    )
    results = {"found_kinds": Layout(known.shape, np.uint8, order)}
    if with_bits:
        words = math.ceil(operands.q_len / QUERIES_PER_WORD), aligned_keys(operands.kv_len)
        results["found_bits"] = Layout((*known.shape[:-2], *words), np.uint16, order)
    query_shift, key_shift = (x.bit_length() - 1 for x in tile)
    got = launch(
        {"known_kinds": (known, order)}, results, query_shift=query_shift, key_shift=key_shift
    )
    kinds = got["found_kinds"]
    return Tiles(kinds >= _PARTIAL, (kinds == _FULL) & are_others_full), got.get("found_bits")

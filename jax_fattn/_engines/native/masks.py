"""A mask as our own kernels get it: cells that say what to skip, and what the rest must ask."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fattn._ffi.layouts import Layouts, Shown
from jax_fattn._problem import Operands, Options, resize
from jax_fattn._problem.mask_forms import powers_of_two, with_mask_as_bits
from jax_fattn._problem.tiles import Tiles, classify_tiles

# These are as in xla_ffi/kernels/attention/mask.h.
_STRIP_SHIFT, _CELLS_PER_WORD = 6, 32


class Arguments(NamedTuple):
    named: list[tuple[str, Shown]]
    attributes: dict[str, Any]


def differs_within_group(operands: Operands) -> bool:
    forms = (operands.mask, operands.mask_bits, operands.block_mask)
    has_heads = any(x is not None and x.shape[-3] > 1 for x in forms)
    has_heads |= operands.mask_mod is not None and operands.mask_mod.has_heads
    return has_heads and operands.q_heads > operands.kv_heads


def bits_alone(layouts: Layouts) -> Arguments:
    bits = layouts.operands.mask_bits
    return Arguments([] if bits is None else [("bits", layouts.like_logits(bits))], {})


def mask_arguments(
    layouts: Layouts,
    options: Options,
    most_cells: int,
    survey: Callable[[Operands, tuple[int, int]], tuple[Tiles, Array | None]],
    key_tile: int | None = None,
    is_ordered: bool = False,
    least_cell: int = 1,
) -> Arguments:
    """Most kernels hold strips of queries. One that holds keys says how many.

    `survey` gives the tiles and the bits of a call that has a mask_mod, as they are shown.
    """
    if not layouts.operands.has_any_mask:
        return Arguments([], {})
    operands, is_backward = with_mask_as_bits(layouts.operands), key_tile is not None
    passing = operands.q_len if is_backward else operands.kv_len
    shift = max(max((passing - 1) // most_cells, least_cell - 1).bit_length(), _STRIP_SHIFT)
    tile = (1 << shift, 1 << _STRIP_SHIFT) if is_backward else (1 << _STRIP_SHIFT, 1 << shift)
    tiles, bits = (
        survey(operands, tile)
        if operands.mask_mod
        else (classify_tiles(operands, options, *tile), None)
    )
    cells = _as_words([x.mT if is_backward else x for x in tiles])

    arrays = {"cells": cells, "bits": operands.mask_bits, "ranges": operands.key_ranges}
    if key_tile is not None and is_ordered:
        arrays["tickets"] = _tickets(tiles.some.mT, key_tile >> _STRIP_SHIFT)
    attributes = {"cell_shift": np.int64(shift)}
    if (blocks := operands.block_mask) is not None and (size := options.block_size) is not None:
        # The cells say all there is to say of blocks that they divide.
        sides = zip(blocks.shape[-2:], size, tile, strict=True)
        if any(count > 1 and block % side for count, block, side in sides):
            arrays["blocks"] = blocks
            attributes |= {"block_rows": np.int64(size[0]), "block_columns": np.int64(size[1])}
    arrays |= {} if bits is None else {"bits": bits}
    named = [
        (
            name,
            layouts.like_logits(x) if x.ndim == operands.query.ndim else (x, tuple(range(x.ndim))),
        )
        for name, x in arrays.items()
        if x is not None
    ]
    return Arguments(named, attributes)


def _tickets(cells: Array, strips: int) -> Array:
    """For each tile of so many strips, and each cell: how many earlier tiles have that cell."""
    *leading, count, width = cells.shape
    visits = resize(cells, -2, count + -count % strips).reshape(*leading, -1, strips, width).any(-2)
    return jnp.cumsum(visits, -2, dtype=jnp.int32) - visits


def _as_words(planes: list[Array]) -> Array:
    """The planes' words alternate."""
    *leading, count = planes[0].shape
    padded = (resize(x, -1, count + -count % _CELLS_PER_WORD) for x in planes)
    cells = jnp.stack([x.reshape(*leading, -1, _CELLS_PER_WORD) for x in padded], -2)
    bit = powers_of_two(np.uint32, -1, cells.ndim)
    return jnp.where(cells, bit, 0).sum(-1, dtype=jnp.uint32).reshape(*leading, -1)

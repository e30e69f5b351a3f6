"""`mask_tiles`: which tiles of a call the kernels skip, as numbers and as a picture."""

import dataclasses
import functools
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fattn._api import arguments
from jax_fattn._api.attention import attention, prepare
from jax_fattn._problem import Operands, Options
from jax_fattn._problem.mask_forms import index_along
from jax_fattn._problem.mods.mod import Mod
from jax_fattn._problem.tiles import Tiles, classify_tiles

_TILE, _TILES_AT_ONCE = 64, 4096
_EMPTY, _PARTIAL, _FULL = range(3)
_MARKS = "·▒█"


@dataclasses.dataclass(frozen=True, eq=False)
class MaskTiles:
    """The tiles of 64 queries by 64 keys. Printing it draws the first row's first head."""

    kinds: np.ndarray
    """int8 `[*B, N, ceil(T / 64), ceil(S / 64)]`, where 0 is empty, 1 partial and 2 full."""

    @property
    def share(self) -> float:
        """The share of the tiles that are not empty, which a call's time follows."""
        return np.count_nonzero(self.kinds) / max(self.kinds.size, 1)

    def picture(self, row: int = 0, head: int = 0, width: int = 64) -> str:
        """A line for queries and a column for keys. Rows are counted over all batch dimensions.

        With more than `width` tiles along a side, a character stands for several.
        """
        *batch, heads, _, _ = self.kinds.shape
        counts = {"row": (row, int(np.prod(batch))), "head": (head, heads)}
        for name, (index, count) in counts.items():
            if not 0 <= arguments.whole_number(name, index) < count:
                raise ValueError(
                    f"{name} must be at least 0 and less than {count}, but is {index}."
                )
        if arguments.whole_number("width", width) < 1:
            raise ValueError(f"width must be at least 1, but is {width}.")
        least = most = self.kinds[np.unravel_index(row * heads + head, self.kinds.shape[:-2])]
        for axis, tiles in enumerate(least.shape):
            starts = np.arange(0, tiles, max(-(-tiles // width), 1))
            least, most = (
                np.minimum.reduceat(least, starts, axis),
                np.maximum.reduceat(most, starts, axis),
            )
        kinds = np.where(least == most, most, _PARTIAL)
        return "\n".join("".join(_MARKS[kind] for kind in line) for line in kinds)

    def __str__(self) -> str:
        legend = f"{_MARKS[_EMPTY]} empty, {_MARKS[_PARTIAL]} partial, {_MARKS[_FULL]} full"
        summary = f"{self.share:.1%} of the tiles are not empty ({legend})"
        return f"{self.picture()}\n{summary}" if self.kinds.size else summary


def mask_tiles(*args: Any, **kwargs: Any) -> MaskTiles:
    """Sorts the tiles of a call of `attention` with these arguments, as its kernels would.

    Every masking option counts. A `jax.ShapeDtypeStruct` may stand for query, key, value and bias.
    """
    given = inspect.signature(attention).bind(*args, **kwargs).arguments
    if given.get("key_indices") is not None:
        raise ValueError("A call with key_indices has no tiles. Leave it out of mask_tiles.")
    unread = ("query", "key", "value", "bias", "sinks")
    for name, x in given.items():
        is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x))
        if name not in unread and (is_abstract or arguments.is_traced(x)):
            raise TypeError(
                f"mask_tiles needs the values of {name}. Call it outside jit, with arrays."
            )

    def classify(mask: Any) -> Any:
        shapes = {name: x for name, x in given.items() if name in unread and hasattr(x, "dtype")}
        zeros = {name: jnp.zeros(x.shape, x.dtype) for name, x in shapes.items()}
        operands, _, options, *_ = prepare(**given | zeros | {"mask": mask})
        if operands.mask is not None:
            shape = (*operands.mask.shape[:-1], operands.kv_len)
            operands = operands._replace(mask=jnp.broadcast_to(operands.mask, shape))
        counts = -(-operands.q_len // _TILE), -(-operands.kv_len // _TILE)
        shapes_found.append((*operands.batch, operands.q_heads, *counts))
        if operands.is_empty:
            return np.int8(_EMPTY), None, np.int8(_EMPTY)
        lengths_found[:] = operands.q_len, operands.kv_len
        alone = Operands(*operands[:3], mask_mod=operands.mask_mod), Options(options.scale)
        others, own = (
            classify_tiles(*problem, _TILE, _TILE)
            for problem in ((operands._replace(mask_mod=None), options), alone)
        )
        return _kinds_of(others), operands.mask_mod, jnp.where(others.some, _kinds_of(own), 0)

    shapes_found: list[tuple[int, ...]] = []
    lengths_found: list[int] = []
    mask = None if given.get("mask") is None else arguments.as_array("mask", given["mask"])
    kinds, mod, by_bounds = jax.jit(classify)(mask)
    if mod is not None:
        kinds = np.minimum(kinds, _looked_at(mod, np.asarray(by_bounds), *lengths_found))
    return MaskTiles(np.broadcast_to(np.asarray(kinds), shapes_found[0]))


def _kinds_of(tiles: Tiles) -> jax.Array:
    return tiles.some.astype(jnp.int8) + tiles.full


def _looked_at(mod: Mod, kinds: np.ndarray, q_len: int, kv_len: int) -> np.ndarray:
    """Evaluates a mask_mod in the tiles that its bounds leave partial, as the kernels do."""

    def kind_of(mod: Mod, place: jax.Array) -> jax.Array:
        query, key = (
            jnp.minimum(place[axis] * _TILE + index_along(axis, _TILE, kinds.ndim), length - 1)
            for axis, length in ((-2, q_len), (-1, kv_len))
        )
        shown = mod.on_pairs(query, key)
        return _kinds_of(Tiles(shown.any((-2, -1)), shown.all((-2, -1))))

    leading = np.broadcast_shapes(kinds.shape[:-2], *(x.shape[:-2] for x in mod.terms))
    kinds = np.broadcast_to(kinds, (*leading, *kinds.shape[-2:])).copy()
    places = np.argwhere((kinds == _PARTIAL).reshape(-1, *kinds.shape[-2:]).any(0)).astype(np.int32)
    batch = max(_TILES_AT_ONCE // math.prod(leading), 1)
    found = jax.lax.map(functools.partial(kind_of, mod), places, batch_size=batch)
    kinds[..., places[:, 0], places[:, 1]] = np.moveaxis(np.asarray(found), 0, -1)
    return kinds

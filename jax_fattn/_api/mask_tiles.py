"""`mask_tiles`: which tiles of a call the kernels skip, as numbers and as a picture."""

import dataclasses
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fattn._api import arguments
from jax_fattn._api.attention import attention, prepare
from jax_fattn._problem.tiles import classify_tiles

_TILE = 64
_EMPTY, _PARTIAL, _FULL = range(3)
_MARKS = "·▒█"


@dataclasses.dataclass(frozen=True, eq=False)
class MaskTiles:
    """The tiles of 64 queries by 64 keys. Printing it draws the first row's first head."""

    # int8 [*B, N, ceil(T / 64), ceil(S / 64)]: 0 is empty, 1 partial and 2 full.
    kinds: np.ndarray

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
    unread = ("query", "key", "value", "bias", "sinks")
    for name, x in given.items():
        is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x))
        if name not in unread and (is_abstract or arguments.is_traced(x)):
            raise TypeError(
                f"mask_tiles needs the values of {name}. Call it outside jit, with arrays."
            )

    def classify(mask: Any) -> jax.Array:
        shapes = {name: x for name, x in given.items() if name in unread and hasattr(x, "dtype")}
        zeros = {name: jnp.zeros(x.shape, x.dtype) for name, x in shapes.items()}
        operands, _, options, _, _ = prepare(**given | zeros | {"mask": mask})
        if operands.mask is not None:
            shape = (*operands.mask.shape[:-1], operands.kv_len)
            operands = operands._replace(mask=jnp.broadcast_to(operands.mask, shape))
        counts = -(-operands.q_len // _TILE), -(-operands.kv_len // _TILE)
        shapes_found.append((*operands.batch, operands.q_heads, *counts))
        if operands.is_empty:
            return jnp.zeros((), jnp.int8)
        some, full = classify_tiles(operands, options, _TILE, _TILE)
        return some.astype(jnp.int8) + full

    shapes_found: list[tuple[int, ...]] = []
    mask = None if given.get("mask") is None else arguments.as_array("mask", given["mask"])
    kinds = np.asarray(jax.jit(classify)(mask))
    return MaskTiles(np.broadcast_to(kinds, shapes_found[0]))

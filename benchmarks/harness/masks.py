"""Masks as rules, from which come both a run-time array and FlexAttention's block mask."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

Tables = Mapping[str, Any]
# Gets tables and the indices of row, head, query and key. It uses only operators and indexing,
# so that it runs on the arrays of NumPy, JAX and PyTorch alike.
Rule = Callable[[Tables, Any, Any, Any, Any], Any]
Shape = tuple[int, int, int]  # Rows, query heads and tokens.


@dataclasses.dataclass(frozen=True)
class Mask:
    description: str
    rule: Rule
    draw_tables: Callable[[np.random.Generator, Shape], Tables] = lambda rng, shape: {}
    axes: Literal["B1TS", "1NTS", "B11S"] = "B1TS"
    grain: int = 1  # The rule is constant in aligned squares of this side.

    def tables(self, shape: Shape) -> Tables:
        return self.draw_tables(np.random.default_rng(1), shape)

    def squares(self, shape: Shape) -> Array:
        """One value for each square of the grain."""
        sizes = self._sizes(shape)
        tables = {name: jnp.asarray(table) for name, table in self.tables(shape).items()}
        rows, heads, queries, keys = jnp.ix_(*map(jnp.arange, sizes))
        squares = self.rule(tables, rows, heads, queries * self.grain, keys * self.grain)
        return jnp.broadcast_to(squares, sizes)

    def array(self, shape: Shape) -> Array:
        return self.squares(shape).repeat(self.grain, 2).repeat(self.grain, 3)

    def pairs(self, shape: Shape) -> float:
        """The visible pairs in all rows, for the mean head."""
        batch, _, tokens = shape
        indices = np.ix_(*(np.arange(size, dtype=np.int32) for size in self._sizes(shape)))
        rows, heads, queries, keys = indices
        squares = self.rule(
            self.tables(shape), rows, heads, queries * self.grain, keys * self.grain
        )
        return float(np.count_nonzero(squares) / squares.size * batch * tokens**2)

    def _sizes(self, shape: Shape) -> list[int]:
        batch, heads, tokens = shape
        if tokens % self.grain:
            raise ValueError(f"{tokens} tokens are no whole number of blocks of {self.grain}.")
        sizes = batch, heads, tokens // self.grain, tokens // self.grain
        return [1 if axis == "1" else size for axis, size in zip(self.axes, sizes, strict=True)]


def causal() -> Mask:
    return Mask("`k <= q`", lambda tables, b, h, q, k: k <= q)


def window(width: int) -> Mask:
    return Mask(f"a causal window of {width:,}", lambda _, b, h, q, k: (k <= q) & (k > q - width))


def prefix(shortest: int, longest: int) -> Mask:
    return Mask(
        f"causal, or in a prefix of {shortest:,} to {longest:,}",
        lambda tables, b, h, q, k: (k <= q) | (k < tables["prefix"][b]),
        lambda rng, shape: {"prefix": rng.integers(shortest, longest + 1, shape[0], np.int32)},
    )


def images(width: int, count: int, size: int) -> Mask:
    text = window(width)

    def draw_tables(rng: np.random.Generator, shape: Shape) -> Tables:
        batch, _, tokens = shape
        stretch = tokens // count  # Each holds one image, so that none overlap.
        image = np.zeros((batch, tokens), np.int32)
        for row, number in np.ndindex(batch, count):
            start = number * stretch + rng.integers(stretch - size + 1)
            image[row, start : start + size] = number + 1
        return {"image": image}

    def rule(tables: Tables, b: Any, h: Any, q: Any, k: Any) -> Any:
        image = tables["image"][b, q]
        return text.rule(tables, b, h, q, k) | ((image > 0) & (image == tables["image"][b, k]))

    return Mask(f"{text.description}, or in one of {count} images of {size}", rule, draw_tables)


def frames(size: int) -> Mask:
    return Mask(f"causal in frames of {size:,}", lambda _, b, h, q, k: k // size <= q // size)


def answers(prompt: int, size: int) -> Mask:
    def rule(tables: Tables, b: Any, h: Any, q: Any, k: Any) -> Any:
        return (k <= q) & ((k < prompt) | ((k - prompt) // size == (q - prompt) // size))

    return Mask(f"causal, with answers of {size:,} to one prompt of {prompt:,}", rule)


def blocks(size: int, share: float) -> Mask:
    def draw_tables(rng: np.random.Generator, shape: Shape) -> Tables:
        _, heads, tokens = shape
        count = tokens // size
        return {"kept": (rng.random((heads, count, count)) < share) | np.eye(count, dtype=bool)}

    return Mask(
        f"for each head, the diagonal and {share:.0%} of the blocks of {size}",
        lambda tables, b, h, q, k: tables["kept"][h, q // size, k // size],
        draw_tables,
        axes="1NTS",
        grain=size,
    )


def neighbourhood(grid: tuple[int, ...], window: tuple[int, ...], box: tuple[int, ...]) -> Mask:
    """The tokens come box by box. A window that would leave the grid is moved into it."""

    def draw_tables(rng: np.random.Generator, shape: Shape) -> Tables:
        places = np.indices(grid, np.int32).reshape(len(grid), -1)
        places = places[:, np.lexsort((places // np.array(box)[:, None])[::-1])]
        sizes, lengths = np.array(window)[:, None], np.array(grid)[:, None]
        return {
            "place": places,
            "start": (places - sizes // 2).clip(0, lengths - sizes).astype(np.int32),
        }

    def rule(tables: Tables, b: Any, h: Any, q: Any, k: Any) -> Any:
        aheads = (tables["place"][i, k] - tables["start"][i, q] for i in range(len(grid)))
        inside = ((x >= 0) & (x < size) for x, size in zip(aheads, window, strict=True))
        return functools.reduce(operator.and_, inside)

    sizes = (" x ".join(map(str, x)) for x in (window, grid, box))
    return Mask("a neighbourhood of {} in {}, in boxes of {}".format(*sizes), rule, draw_tables)


def random_keys(share: float) -> Mask:
    return Mask(
        f"a random {share:.0%} of the keys",
        lambda tables, b, h, q, k: tables["kept"][b, k],
        lambda rng, shape: {"kept": rng.random((shape[0], shape[2])) < share},
        axes="B11S",
    )

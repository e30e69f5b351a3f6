"""The terms of a user's function, and their gradients, as our own kernels have them in memory."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._engines.native.mod_source import Sum
from jax_fattn._ffi.custom_call import Layout
from jax_fattn._ffi.layouts import Layouts, Shown
from jax_fattn._problem import resize, sum_to_shape
from jax_fattn._problem.mods.mod import Mod

# These are as in mods.h and exact_sum.h, in xla_ffi/kernels/attention.
_OVERHANG, _HEAD_SLOTS, _EXACT_HEAD_SLOTS, _EXACT_BINS = 384, 512, 64, 10


def _diagonal_tables(mod: Mod) -> dict[int, int]:
    """For each such term, the place of the main diagonal."""
    lookups = (x.args for x in mod.nodes if x.op == "lookup")
    return {table.detail: place.detail for table, place in lookups if place.op == "diagonal"}


def main_diagonal(mod: Mod) -> int:
    """It is the same in all the tables of a call, and counts what lies before them."""
    return max(_diagonal_tables(mod).values(), default=0) + _OVERHANG


def _margins(mod: Mod, number: int) -> tuple[int, int]:
    """A tile may hang over the ends of a row, and kernels read and add there unchecked."""
    if number in _diagonal_tables(mod):
        return _OVERHANG, _OVERHANG
    if mod.sides[number] == "head":
        return 0, 0
    return 0, _OVERHANG + -mod.terms[number].shape[-2] % 4  # They read four words at once.


def shown_terms(layouts: Layouts, name: str, mod: Mod | None) -> Iterator[tuple[str, Shown]]:
    for number, x in enumerate(mod.terms if mod else ()):
        assert mod is not None
        is_float = number in mod.float_terms
        words = lax.collapse(x, -2).astype(jnp.float32 if is_float else jnp.int32)
        words = jnp.pad(words, [(0, 0)] * (words.ndim - 1) + [_margins(mod, number)])
        yield name, layouts.like_terms(words)


def gradient_layouts(
    layouts: Layouts, mod: Mod, sums: tuple[Sum, ...], is_exact: bool
) -> dict[str, Layout]:
    found = {}
    for own in sums:
        x = mod.terms[own.term]
        entries = math.prod(x.shape[-2:]) + sum(_margins(mod, own.term))
        if own.by == "Head":
            entries = _EXACT_HEAD_SLOTS if is_exact else _HEAD_SLOTS
        words = entries * (2 * _EXACT_BINS + 2) if is_exact else entries
        shape = (*layouts.leading_of_term_gradient(x), words)
        dtype = np.int32 if is_exact else np.float32
        found[f"dterm{own.term}"] = Layout(shape, dtype, tuple(range(len(shape))))
    return found


def term_gradients(mod: Mod, trained: tuple[int, ...], got: dict[str, Array]) -> Mod:
    def gradient(number: int) -> Array:
        x = mod.terms[number]
        if (sums := got.get(f"dterm{number}")) is None:
            return jnp.zeros_like(x)
        sums = lax.collapse(_from_bins(sums) if sums.dtype == np.int32 else sums, -3, -1)
        if (entries := math.prod(x.shape[-2:])) == 1 and mod.sides[number] == "head":
            sums = sums.sum(-1, keepdims=True)
        sums = resize(sums[..., _margins(mod, number)[0] :], -1, entries)
        return sum_to_shape(sums, (*x.shape[:-2], entries)).reshape(x.shape)

    return mod.with_terms(gradient(i) if i in trained else None for i in range(len(mod.terms)))


def _from_bins(words: Array) -> Array:
    """Each entry has some sums of 64 bits, whose units are 2**32 apart, and then a flag for NaN."""
    low, high = jnp.unstack(words.reshape(*words.shape[:-1], -1, _EXACT_BINS + 1, 2), axis=-1)
    # Read as signed, the low word has borrowed from the high one.
    parts = low.astype(jnp.float32), high.astype(jnp.float32) + (low < 0)
    exponents = np.int32(32 * np.arange(_EXACT_BINS) - 150).reshape((1,) * words.ndim + (-1,))
    total = sum(jnp.ldexp(x[..., :-1], exponents + 32 * i) for i, x in enumerate(parts))
    return jnp.where(low[..., -1] == 0, jnp.sum(total, -1), jnp.nan)

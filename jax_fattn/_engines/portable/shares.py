"""Work that several blocks share: how often to split it, and the sum of their shares of dbias."""

import math

import jax.numpy as jnp
from jax import Array

from jax_fattn._ffi.custom_call import Layout
from jax_fattn._problem import Operands, resize, sum_to_shape
from jax_fattn._problem.mask_forms import aligned_keys

_MOST_WAVES = 4  # More splits than fill these gain nothing.


def splits_for(blocks: float, steps: float, wave: int, overhead: int) -> int:
    """Each of so many blocks is split so often, to fill the GPU in whole waves.

    A split also starts, and writes results that are read again. That costs `overhead` steps.
    """
    most = min(int(steps) // overhead, math.ceil(_MOST_WAVES * wave / blocks))
    return min(
        range(1, max(most, 1) + 1),
        key=lambda n: math.ceil(blocks * n / wave) * (steps / n + overhead),
    )


def dbias_layout(operands: Operands, leading: tuple[int, ...], lines: int) -> Layout:
    """It has the bias's dtype if nothing is left to sum."""
    bias = operands.bias
    assert bias is not None
    is_final = math.prod(leading) * lines == math.prod(bias.shape[:-1]) and bias.itemsize == 2
    shape = (*leading, lines, aligned_keys(operands.kv_len))
    return Layout(shape, bias.dtype if is_final else jnp.float32, tuple(range(len(shape))))


def summed_dbias(operands: Operands, shares: Array) -> Array:
    bias, (*batch, kv_heads, group, _, width) = operands.bias, shares.shape
    assert bias is not None
    shares = shares.reshape(*batch, kv_heads * group, -1, bias.shape[-2], width)
    total = sum_to_shape(shares, (*bias.shape[:-2], 1, bias.shape[-2], width))
    return resize(total[..., 0, :, :], -1, operands.kv_len).astype(bias.dtype)

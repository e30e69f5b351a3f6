"""What was asked: the one canonical problem that every entry point makes of a call."""

from jax_fattn._problem.operands import (
    FAR,
    FP8_DTYPES,
    MASKING_BIAS,
    SHAREABLE,
    Cotangents,
    Gradients,
    Operands,
    Remainders,
    Results,
    Unstructured,
    accumulator_dtype,
    resize,
    sum_to_shape,
)
from jax_fattn._problem.options import Options

__all__ = [
    "FAR",
    "FP8_DTYPES",
    "MASKING_BIAS",
    "SHAREABLE",
    "Cotangents",
    "Gradients",
    "Operands",
    "Options",
    "Remainders",
    "Results",
    "Unstructured",
    "accumulator_dtype",
    "resize",
    "sum_to_shape",
]

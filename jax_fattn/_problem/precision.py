"""What JAX's precision of matrix products means for float32 on a GPU."""

from typing import Any

from jax import lax

TF32 = {"TF32_TF32_F32", "BF16_BF16_F32", "F16_F16_F32", "DEFAULT", "HIGH"}
EXACT = {"F32_F32_F32", "TF32_TF32_F32_X3", *(f"BF16_BF16_F32_X{n}" for n in (3, 6, 9)), "HIGHEST"}


def precision_names(precision: Any) -> set[str]:
    """The names of the precisions that JAX is given, which may be one for each factor."""
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return precision_names(precision[0]) | precision_names(precision[1])
    if precision is None or (isinstance(precision, str) and precision.islower()):
        precision = lax.Precision(precision)
    return {getattr(precision, "name", str(precision))}

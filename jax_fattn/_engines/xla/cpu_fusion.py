"""Keeps a matrix product out of the CPU compiler's fusion with a sum that follows it.

Before JAX 0.12, that fusion reads stray memory if a factor is constant, as a zero tangent is.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def kept_apart(product: Array) -> Array:
    """The identity, which compiles to nothing on any other device."""
    return _kept_apart_p.bind(product)


def _rounded_to_itself(x: Array) -> Array:
    """An `optimization_barrier` would be gone by the time that XLA fuses."""
    bits = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, bits.nexp, bits.nmant)


_kept_apart_p = Primitive("jax_fattn_kept_apart")
_kept_apart_p.def_impl(lambda x: x)
_kept_apart_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_kept_apart_p, lambda _, x: [x])
mlir.register_lowering(_kept_apart_p, mlir.lower_fun(_rounded_to_itself, False), platform="cpu")
batching.defvectorized(_kept_apart_p)
ad.deflinear2(_kept_apart_p, lambda cotangent, _: [kept_apart(cotangent)])

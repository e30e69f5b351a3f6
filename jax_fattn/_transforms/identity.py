"""Makes primitives that mark an array in a traced program, and compile to nothing."""

from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_fattn._ffi.custom_call import register_lowering


def identity_primitive(name: str) -> Primitive:
    """It ignores its parameters, and passes a tangent on. A caller may replace any of its rules."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x, **_: x)
    primitive.def_abstract_eval(lambda aval, **_: aval)
    register_lowering(primitive, lambda _site, x, **_: [x])
    batching.defvectorized(primitive)
    ad.defjvp(primitive, lambda tangent, _x, **_: tangent)
    return primitive

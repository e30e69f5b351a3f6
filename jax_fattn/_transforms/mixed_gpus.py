"""On a host with several kinds of GPU, has JAX lower a program anew for each.

JAX shares one lowering among all devices of a platform, unless the program's types name a mesh or
it has a callback. It looks for those in the parameters of every primitive too.
"""

import functools
from typing import Any

import jax
from jax import Array

from jax_fattn._ffi import hardware
from jax_fattn._ffi.custom_call import kind_on_mesh
from jax_fattn._transforms.identity import identity_primitive


def lowered_for_its_device(x: Array) -> Array:
    """The identity."""
    if kind_on_mesh(jax.typeof(x)) is not None or len(hardware.local_gpus()) < 2:
        return x
    return _identity_p.bind(x, never_run=_callback())


@functools.cache
def _callback() -> Any:
    result = jax.ShapeDtypeStruct((), "int32")
    return jax.make_jaxpr(lambda: jax.pure_callback(int, result))()


_identity_p = identity_primitive("jax_fattn_per_device")

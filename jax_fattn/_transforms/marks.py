"""While calls are being explained, each leaves a mark in the traced program."""

import functools
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_fattn._engines.advice import Usage
from jax_fattn._problem import Operands, Options
from jax_fattn._problem.origin import caller
from jax_fattn._transforms.own_queries import obstacle

# A part of the key of JAX's caches. With a new value, a function that was traced before is traced
# again, and what is traced meanwhile is never run.
marking = jax.make_user_context(None)

mark_p = Primitive("jax_fattn_mark")
mark_p.multiple_results = True
mark_p.def_impl(lambda *arrays, **_: arrays)
mark_p.def_abstract_eval(lambda *avals, **_: avals)


def marked(
    operands: Operands, sinks: Array | None, options: Options, is_ring: bool = False
) -> tuple[Operands, Array | None, Options]:
    """The same problem. The origin in its options leads from its primitives back to the mark."""
    if marking.value is None:
        return operands, sinks, options
    options = options.replace(origin=caller())
    trained = operands.query, operands.key, operands.value, operands.bias, sinks, operands.score_mod
    arrays, tree = jax.tree.flatten(trained)
    bind = functools.partial(
        mark_p.bind,
        options=options,
        is_differentiated=False,
        obstacle=obstacle(operands, options),
        usage=Usage(operands.has_compact_mask, is_ring and operands.segment_ids is not None),
    )
    query, key, value, bias, sinks, mod = jax.tree.unflatten(tree, bind(*arrays))
    operands = operands._replace(query=query, key=key, value=value, bias=bias, score_mod=mod)
    return operands, sinks, options


def _differentiate(arrays: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return mark_p.bind(*arrays, **params | {"is_differentiated": True}), tangents


ad.primitive_jvps[mark_p] = _differentiate
batching.primitive_batchers[mark_p] = lambda arrays, axes, **params: (
    mark_p.bind(*arrays, **params),
    axes,
)

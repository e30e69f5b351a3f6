"""The forward and the backward primitive: their types, batching and lowering."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_fattn import _blockwise, _blockwise_backward, _hardware
from jax_fattn._custom_call import Site, like, register_lowering
from jax_fattn._errors import UnsupportedError
from jax_fattn._fp8 import through_bfloat16
from jax_fattn._fused import Fused
from jax_fattn._meshes import spec_of, without_types
from jax_fattn._problem import Cotangents, Gradients, Operands, Options, accumulator_dtype

forward_p = Primitive("jax_fattn_forward")
backward_p = Primitive("jax_fattn_backward")


def forward(
    operands: Operands, options: Options, with_residual: bool
) -> tuple[Array, Array | None]:
    arrays, tree = jax.tree.flatten(operands)
    bind = functools.partial(
        forward_p.bind, tree=tree, options=options, with_residual=with_residual
    )
    *batch, _, heads, _ = spec = spec_of(operands.query)
    out, *rest = without_types(bind, [spec, jax.P(*batch, heads)][: 1 + with_residual])(*arrays)
    return out, rest[0] if rest else None


def backward(
    operands: Operands, cotangents: Cotangents, options: Options, with_dbias: bool
) -> Gradients:
    arrays, tree = jax.tree.flatten((operands, cotangents))
    bind = functools.partial(backward_p.bind, tree=tree, options=options, with_dbias=with_dbias)
    return Gradients(*without_types(bind, [spec_of(x) for x in arrays[: 3 + with_dbias]])(*arrays))


def refuse_forward_mode(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "jax_fattn's fused route has first derivatives in reverse mode only. For jax.jvp, "
        'jax.jacfwd or second derivatives, pass implementation="xla".'
    )


def plain_forward(
    operands: Operands, options: Options, with_residual: bool = True
) -> tuple[Array, Array]:
    if operands.descale is not None:
        return through_bfloat16(lambda wide: _blockwise.forward(wide, options), operands)
    return _blockwise.forward(operands, options, with_residual)


@forward_p.def_abstract_eval
def _forward_types(*avals: Any, tree: Any, options: Options, with_residual: bool) -> list[Any]:
    query, _, value = avals[:3]
    *batch, q_len, heads, _ = query.shape
    out = like(query, (*batch, q_len, heads, value.shape[-1]), query.dtype)
    residual = like(query, (*batch, heads, q_len), accumulator_dtype(query.dtype))
    return [out, residual] if with_residual else [out]


@backward_p.def_abstract_eval
def _backward_types(*avals: Any, tree: Any, options: Options, with_dbias: bool) -> list[Any]:
    return [like(avals[0], x.shape, x.dtype) for x in avals[: 4 if with_dbias else 3]]


def _map_in_front(arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[int, list[Array]]:
    """The mapped size, and the arrays with that axis first: of size 1 where they lack it."""
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return size, [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]


def _fill(tree: Any, size: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape[1:])), tree)


def _batch_forward(
    arrays: Sequence[Array], axes: Any, *, tree: Any, options: Options, with_residual: bool
) -> tuple[list[Array], list[int]]:
    size, arrays = _map_in_front(arrays, axes)
    operands = tree.unflatten(arrays)
    if operands.page_table is None:
        shared = {"bias": operands.bias, "mask": operands.mask}
        options = options.replace(mapped_dims=options.mapped_dims + 1)
        results = jax.tree.leaves(
            forward(_fill(operands, size)._replace(**shared), options, with_residual)
        )
    else:
        rows = operands.query.shape[1]
        merged = forward(_merge_paged(operands, size), options, with_residual)
        results = [x.reshape(size, rows, *x.shape[1:]) for x in jax.tree.leaves(merged)]
    return results, [0] * len(results)


def _merge_paged(operands: Operands, size: int) -> Operands:
    """A paged call has one batch dimension and one pool, so mapped ones are laid end to end."""
    pools = max(operands.key.shape[0], operands.value.shape[0])
    key, value = _fill((operands.key, operands.value), pools)
    operands = _fill(operands, size)._replace(key=key, value=value)
    assert operands.page_table is not None
    first_page = jnp.arange(pools, dtype=jnp.int32)[:, None, None] * key.shape[1]
    operands = operands._replace(page_table=operands.page_table + first_page)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), operands)


def _batch_backward(
    arrays: Sequence[Array], axes: Any, *, tree: Any, options: Options, with_dbias: bool
) -> tuple[list[Array], list[int]]:
    size, arrays = _map_in_front(arrays, axes)
    operands, cotangents = tree.unflatten(arrays)
    # Each mapped element has a dbias of its own, and dbias has the shape of the bias.
    shared = {"mask": operands.mask} | ({} if with_dbias else {"bias": operands.bias})
    operands = _fill(operands, size)._replace(**shared)
    options = options.replace(mapped_dims=options.mapped_dims + 1)
    results = jax.tree.leaves(backward(operands, _fill(cotangents, size), options, with_dbias))
    return results, [0] * len(results)


def _fused_at(site: Site) -> Fused:
    return Fused((None if site.is_export else _hardware.local_gpu()) or _hardware.ANY_GPU, site)


def fused_forward(
    site: Site, *arrays: Array, tree: Any, options: Options, with_residual: bool
) -> Sequence[Any]:
    results = _fused_at(site).forward(tree.unflatten(arrays), options, with_residual)
    return results[: 1 + with_residual]


def fused_backward(
    site: Site, *arrays: Array, tree: Any, options: Options, with_dbias: bool
) -> Sequence[Any]:
    operands, cotangents = tree.unflatten(arrays)
    return jax.tree.leaves(_fused_at(site).backward(operands, cotangents, options, with_dbias))


def xla_forward(
    _: Site, *arrays: Array, tree: Any, options: Options, with_residual: bool
) -> Sequence[Any]:
    if options.implementation == "cudnn":
        raise UnsupportedError(
            'implementation="cudnn" needs a CUDA device, and this call is compiled for another '
            "kind. Pass implementation=None, or run `python -m jax_fattn` to check the set-up."
        )
    return plain_forward(tree.unflatten(arrays), options, with_residual)[: 1 + with_residual]


def xla_backward(
    _: Site, *arrays: Array, tree: Any, options: Options, with_dbias: bool
) -> Sequence[Any]:
    operands, cotangents = tree.unflatten(arrays)
    return jax.tree.leaves(_blockwise_backward.backward(operands, cotangents, options, with_dbias))


def _run_eagerly(primitive: Primitive) -> Any:
    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: tuple[tuple[str, Any], ...], *arrays: Array) -> Any:
        return primitive.bind(*arrays, **dict(params))

    def run(*arrays: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *arrays)

    return run


for _primitive, _batch, _cuda, _other in (
    (forward_p, _batch_forward, fused_forward, xla_forward),
    (backward_p, _batch_backward, fused_backward, xla_backward),
):
    _primitive.multiple_results = True
    _primitive.def_impl(_run_eagerly(_primitive))
    batching.primitive_batchers[_primitive] = _batch
    ad.primitive_jvps[_primitive] = refuse_forward_mode
    register_lowering(_primitive, _cuda, platform="cuda")
    register_lowering(_primitive, _other)

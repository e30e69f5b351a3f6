"""The primitives that engines run: their types, batching and lowering."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_fattn._engines import choose
from jax_fattn._engines.derivatives import NO_FORWARD_MODE
from jax_fattn._engines.plan import Request
from jax_fattn._ffi import hardware
from jax_fattn._ffi.custom_call import Site, like, register_lowering
from jax_fattn._problem import (
    Cotangents,
    Gradients,
    Operands,
    Options,
    Remainders,
    Results,
    accumulator_dtype,
)
from jax_fattn._problem.tangents import Moves, OutputTangents, Trained
from jax_fattn._transforms.meshes import spec_of, without_types
from jax_fattn._transforms.mixed_gpus import lowered_for_its_device

# Parameters: fields of `Request`, and `tree`, which sorts the arrays into its other fields.
forward_p = Primitive("jax_fattn_forward")
backward_p = Primitive("jax_fattn_backward")  # With moves, it gives the backward's tangent.
tangent_p = Primitive("jax_fattn_tangent")
# The forward again, which gets its gradient rule only after any vmap inside the differentiation.
# A rule that vmap had mapped would make a gradient of the bias for each mapped element.
mappable_p = Primitive("jax_fattn_mappable")
FORWARDS = (forward_p, mappable_p)
ALL = (*FORWARDS, backward_p, tangent_p)


def forward(
    operands: Operands,
    options: Options,
    with_residual: bool,
    mapped_dims: int = 0,
    primitive: Primitive = forward_p,
    with_remainders: bool = False,
) -> Results:
    operands = operands._replace(query=lowered_for_its_device(operands.query))
    arrays, tree = jax.tree.flatten((operands, None))
    wanted = {"with_residual": with_residual, "with_remainders": with_remainders}
    bind = functools.partial(
        primitive.bind, tree=tree, options=options, mapped_dims=mapped_dims, **wanted
    )
    *batch, _, heads, _ = spec = spec_of(operands.query)
    specs = _results(
        operands.query.dtype, spec, spec, jax.P(*batch, heads), spec, options, **wanted
    )
    leaves, structure = jax.tree.flatten(specs)
    return jax.tree.unflatten(structure, without_types(bind, leaves)(*arrays))


def _results(
    dtype: Any,
    out: Any,
    next_bits: Any,
    scalars: Any,
    key_weights: Any,
    options: Options,
    with_residual: bool,
    with_remainders: bool,
) -> Results:
    """The results that a forward has, as types or as specs."""
    remainders = Remainders(next_bits if dtype.itemsize == 2 else None, scalars, scalars)
    return Results(
        out,
        scalars if with_residual else None,
        scalars if options.return_max_logits else None,
        remainders if with_remainders else None,
        key_weights if options.return_key_weights else None,
    )


def backward(
    operands: Operands,
    cotangents: Cotangents,
    options: Options,
    with_dbias: bool = False,
    with_dslopes: bool = False,
    mapped_dims: int = 0,
    trained_terms: tuple[int, ...] = (),
    moves: Moves | None = None,
) -> Gradients:
    cotangents = cotangents._replace(dout=lowered_for_its_device(cotangents.dout))
    arrays, tree = jax.tree.flatten((operands, cotangents, moves))
    wanted: dict[str, Any] = {"with_dbias": with_dbias, "with_dslopes": with_dslopes}
    wanted["trained_terms"] = trained_terms
    bind = functools.partial(
        backward_p.bind, tree=tree, options=options, mapped_dims=mapped_dims, **wanted
    )
    trained, structure = jax.tree.flatten(_trained(operands, cotangents, **wanted))
    return jax.tree.unflatten(structure, without_types(bind, list(map(spec_of, trained)))(*arrays))


def _trained(
    operands: Operands,
    cotangents: Cotangents,
    with_dbias: bool,
    with_dslopes: bool,
    trained_terms: tuple[int, ...],
) -> Gradients:
    """The operands that get a gradient."""
    bias, slopes = operands.bias if with_dbias else None, operands.slopes if with_dslopes else None
    mod = operands.score_mod.trained(trained_terms) if operands.score_mod else None
    return Gradients(*operands[:3], bias, slopes, cotangents.sink_weights, mod)


def tangent(
    operands: Operands,
    saved: Cotangents | None,
    moves: Moves,
    options: Options,
    mapped_dims: int = 0,
) -> OutputTangents:
    arrays, tree = jax.tree.flatten((operands, saved, moves))
    bind = functools.partial(tangent_p.bind, tree=tree, options=options, mapped_dims=mapped_dims)
    *batch, _, heads, _ = spec = spec_of(operands.query)
    next_bits = spec if moves.has_next_bits(operands.query.dtype) else None
    specs, structure = jax.tree.flatten(OutputTangents(spec, next_bits, jax.P(*batch, heads)))  # type: ignore[arg-type]
    return jax.tree.unflatten(structure, without_types(bind, specs)(*arrays))


def refuse_forward_mode(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(NO_FORWARD_MODE)


@forward_p.def_abstract_eval
@mappable_p.def_abstract_eval
def _forward_types(*avals: Any, tree: Any, mapped_dims: int, **wanted: Any) -> list[Any]:
    query, key, value = avals[:3]
    *batch, q_len, heads, _ = query.shape
    out = like(query, (*batch, q_len, heads, value.shape[-1]), query.dtype)
    scalars = like(query, (*batch, heads, q_len), accumulator_dtype(query.dtype))
    next_bits = like(query, out.shape, jnp.int8)
    indices = tree.unflatten(avals)[0].key_indices
    count = 0 if indices is None else indices.shape[-1]
    weights = like(query, (*batch, q_len, key.shape[-2], count), scalars.dtype)
    return jax.tree.leaves(_results(query.dtype, out, next_bits, scalars, weights, **wanted))


@tangent_p.def_abstract_eval
def _tangent_types(*avals: Any, **params: Any) -> list[Any]:
    out, residual = _forward_types(*avals, **params, with_residual=True, with_remainders=False)
    _, _, moves = params["tree"].unflatten(avals)
    return [out, *[like(out, out.shape, jnp.int8)] * moves.has_next_bits(out.dtype), residual]


@backward_p.def_abstract_eval
def _backward_types(
    *avals: Any, tree: Any, options: Options, mapped_dims: int, **wanted: Any
) -> list[Any]:
    operands, cotangents, _ = tree.unflatten(avals)
    trained = _trained(operands, cotangents, **wanted)
    return [like(avals[0], x.shape, x.dtype) for x in jax.tree.leaves(trained)]


def _map_in_front(arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[int, list[Array]]:
    """The mapped size, and the arrays with that axis first: of size 1 where they lack it."""
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return size, [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]


def _fill(tree: Any, size: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape[1:])), tree)


def _batch_forward(
    primitive: Primitive,
    arrays: Sequence[Array],
    axes: Any,
    *,
    tree: Any,
    options: Options,
    with_residual: bool,
    with_remainders: bool,
    mapped_dims: int,
) -> tuple[list[Array], list[int]]:
    size, arrays = _map_in_front(arrays, axes)
    operands, _ = tree.unflatten(arrays)
    if operands.page_table is None:
        operands = _fill(operands, size)._replace(**operands.shareable())
        results = jax.tree.leaves(
            forward(operands, options, with_residual, mapped_dims + 1, primitive, with_remainders)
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
    mod, rows = operands.score_mod, operands.query.shape[1]
    operands = _fill(operands, size)._replace(key=key, value=value)
    assert operands.page_table is not None
    first_page = jnp.arange(pools, dtype=jnp.int32)[:, None, None] * key.shape[1]
    table = operands.page_table.clip(0, key.shape[1] - 1)
    operands = operands._replace(page_table=table + first_page)
    if mod is not None:

        def for_each(count: int) -> Callable[[Array], Array]:
            return lambda x: (
                x if x.shape[:2] == (1, 1) else jnp.broadcast_to(x, (size, count, *x.shape[2:]))
            )

        by_sequence = for_each(table.shape[1])
        mod = mod.by_side(query=for_each(rows), key=by_sequence, head=by_sequence)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), operands._replace(score_mod=mod))


def _batch_backward(
    arrays: Sequence[Array],
    axes: Any,
    *,
    tree: Any,
    options: Options,
    with_dbias: bool,
    with_dslopes: bool,
    trained_terms: tuple[int, ...],
    mapped_dims: int,
) -> tuple[list[Array], list[int]]:
    size, arrays = _map_in_front(arrays, axes)
    operands, cotangents, moves = tree.unflatten(arrays)
    wanted = with_dbias, with_dslopes
    # Each mapped element has gradients of its own, which have the shapes of the operands.
    own = Trained(*_trained(operands, cotangents, *wanted, trained_terms)._replace(sinks=None))
    operands, moves = _filled(size, _fill(own, size).put_in(operands), moves)
    grads = backward(
        operands, _fill(cotangents, size), options, *wanted, mapped_dims + 1, trained_terms, moves
    )
    results = jax.tree.leaves(grads)
    return results, [0] * len(results)


def _batch_tangent(
    arrays: Sequence[Array], axes: Any, *, tree: Any, options: Options, mapped_dims: int
) -> tuple[list[Array], list[int]]:
    size, arrays = _map_in_front(arrays, axes)
    operands, saved, moves = tree.unflatten(arrays)
    operands, moves = _filled(size, operands, moves)
    results = jax.tree.leaves(
        tangent(operands, _fill(saved, size), moves, options, mapped_dims + 1)
    )
    return results, [0] * len(results)


def _filled(size: int, operands: Operands, moves: Moves | None) -> tuple[Operands, Any]:
    """What may be shared stays so, unless a tangent of it is not. Tangents get its shape."""
    operands = _fill(operands, size)._replace(**operands.shareable())
    if moves is None:
        return operands, None

    def broadcast(arrays: Trained, others: Trained) -> Trained:
        return jax.tree.map(lambda x, y: jnp.broadcast_arrays(x, y)[0], arrays, others)

    given = {name: x for name in ("tangents", "outer") if (x := getattr(moves, name)) is not None}
    for x in given.values():
        operands = broadcast(Trained.of(operands).where(x), x).put_in(operands)
    given = {name: broadcast(x, Trained.of(operands).where(x)) for name, x in given.items()}
    return operands, _fill(moves._replace(tangents=Trained(), outer=None), size)._replace(**given)


def request_of(
    gpu: hardware.Hardware | None, site: Site, *arrays: Array, tree: Any, **fields: Any
) -> Request:
    """What any primitive asks of the engines."""
    operands, *later = tree.unflatten(arrays)
    given = dict(zip(("cotangents", "moves"), later, strict=False))
    return Request(operands, hardware=gpu, site=site, **given, **fields)


def lower_for_gpu(site: Site, *arrays: Array, **params: Any) -> list[Array]:
    gpu = (None if site.is_export else hardware.local_gpu(site.device_kind)) or hardware.ANY_GPU
    return jax.tree.leaves(choose.run(request_of(gpu, site, *arrays, **params)))


def lower_for_others(site: Site, *arrays: Array, **params: Any) -> list[Array]:
    return jax.tree.leaves(choose.run(request_of(None, site, *arrays, **params)))


def _run_eagerly(primitive: Primitive) -> Any:
    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: tuple[tuple[str, Any], ...], *arrays: Array) -> Any:
        if not isinstance(arrays[0], jax.core.Tracer):
            # JAX found a bad value, and calls this again without jit to learn where it arose.
            checks = {"nan": jax.debug_nans.value, "inf": jax.debug_infs.value}
            kinds = " or ".join(kind for kind, is_on in checks.items() if is_on)
            raise FloatingPointError(f"invalid value ({kinds}) encountered in {primitive.name}")
        return primitive.bind(lowered_for_its_device(arrays[0]), *arrays[1:], **dict(params))

    def run(*arrays: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *arrays)

    return run


batching.primitive_batchers[backward_p] = _batch_backward
batching.primitive_batchers[tangent_p] = _batch_tangent
for _primitive in FORWARDS:
    batching.primitive_batchers[_primitive] = functools.partial(_batch_forward, _primitive)
for _primitive in ALL:
    _primitive.multiple_results = True
    _primitive.def_impl(_run_eagerly(_primitive))
    ad.primitive_jvps[_primitive] = refuse_forward_mode
    register_lowering(_primitive, lower_for_gpu, platform="cuda")
    register_lowering(_primitive, lower_for_others)

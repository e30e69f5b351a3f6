"""A primitive for a map that is linear in some of its arrays, and brings its own rules.

It is traced only when it is lowered. So a tangent that reverse mode transposes costs no tracing.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_fattn._ffi.custom_call import register_lowering
from jax_fattn._transforms.marks import marking
from jax_fattn._transforms.mixed_gpus import lowered_for_its_device

Sparse = Sequence[Array | None]  # None is zero.


class LinearMap(Protocol):
    """It is hashable."""

    @property
    def axis_names(self) -> tuple[Any, ...]:
        """Its collectives run over these."""

    def apply(self, arrays: Sequence[Array]) -> Sequence[Array]: ...

    def types(self, avals: Sequence[Any]) -> Sequence[Any]: ...

    def transposed(self, arrays: Sparse, cotangents: Sparse) -> Sparse:
        """Gives the cotangents of the arrays that are None."""

    def derivative(self, arrays: Sequence[Array], tangents: Sparse) -> Sparse: ...


def linear_call(linear_map: LinearMap, arrays: Sequence[Array]) -> list[Array]:
    # While calls are being explained, the program must show the primitives inside.
    shown = None if marking.value is None else jax.make_jaxpr(linear_map.apply)(arrays)
    first, *others = arrays
    return _linear_p.bind(
        lowered_for_its_device(first), *others, linear_map=linear_map, shown=shown
    )


@dataclasses.dataclass(frozen=True)
class _Mapped:
    """A map under vmap. Its results have the mapped axis first, and so have some of its arrays."""

    inner: LinearMap
    axes: tuple[int | None, ...]
    size: Any
    name: Any
    spmd_name: Any

    @property
    def axis_names(self) -> tuple[Any, ...]:
        return tuple(x for x in self.inner.axis_names if x != self.name)

    def _map(self, function: Any, *in_axes: Any) -> Any:
        return jax.vmap(function, in_axes, 0, self.name, self.size, self.spmd_name)

    def apply(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return self._map(self.inner.apply, self.axes)(tuple(arrays))

    def types(self, avals: Sequence[Any]) -> Sequence[Any]:
        pairs = list(zip(avals, self.axes, strict=True))
        sharding = next((x for x, axis in pairs if axis is not None), avals[0]).sharding
        entry = sharding.spec[0] if 0 in self.axes else None

        def reshaped(x: Any, shape: Sequence[Any], spec: Sequence[Any]) -> Any:
            return x.update(shape=tuple(shape), sharding=sharding.update(spec=jax.P(*spec)))

        own = [
            x if axis is None else reshaped(x, x.shape[1:], x.sharding.spec[1:])
            for x, axis in pairs
        ]
        results = self.inner.types(own)
        return [reshaped(x, (self.size, *x.shape), (entry, *x.sharding.spec)) for x in results]

    def transposed(self, arrays: Sparse, cotangents: Sparse) -> Sparse:
        found = self._map(self.inner.transposed, self.axes, 0)(tuple(arrays), cotangents)
        pairs = zip(found, self.axes, strict=True)
        return [x.sum(0) if x is not None and axis is None else x for x, axis in pairs]

    def derivative(self, arrays: Sequence[Array], tangents: Sparse) -> Sparse:
        return self._map(self.inner.derivative, self.axes, self.axes)(
            tuple(arrays), tuple(tangents)
        )


def _sparse(tangents: Sequence[Any]) -> Sparse:
    return [None if isinstance(x, ad.Zero) else x for x in tangents]


def _differentiate(arrays: Any, tangents: Any, linear_map: LinearMap, **_: Any) -> tuple[Any, Any]:
    results = linear_call(linear_map, arrays)
    pairs = zip(results, linear_map.derivative(arrays, _sparse(tangents)), strict=True)
    return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) if t is None else t for x, t in pairs]


def _transpose(cotangents: Any, *arrays: Any, linear_map: LinearMap, **_: Any) -> Sparse:
    if all(isinstance(x, ad.Zero) for x in cotangents):
        return [None] * len(arrays)
    known = [None if ad.is_undefined_primal(x) else x for x in arrays]
    return linear_map.transposed(known, _sparse(cotangents))


def _batch(axis: Any, arrays: Any, dims: Any, linear_map: LinearMap, **_: Any) -> tuple[Any, Any]:
    if all(x is None for x in dims) and axis.name not in linear_map.axis_names:
        results = linear_call(linear_map, arrays)
        return results, [None] * len(results)
    arrays = [x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(arrays, dims, strict=True)]
    axes = tuple(None if x is None else 0 for x in dims)
    results = linear_call(_Mapped(linear_map, axes, axis.size, axis.name, axis.spmd_name), arrays)
    return results, [0] * len(results)


def _apply(*arrays: Array, linear_map: LinearMap, **_: Any) -> Sequence[Array]:
    return linear_map.apply(arrays)


_linear_p = Primitive("jax_fattn_linear")
_linear_p.multiple_results = True
_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(lambda *avals, linear_map, **_: linear_map.types(avals))
register_lowering(_linear_p, lambda _site, *arrays, **params: _apply(*arrays, **params))
ad.primitive_jvps[_linear_p] = _differentiate
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch

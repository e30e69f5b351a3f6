"""Emits an FFI call that XLA can partition. The only file that touches MLIR."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir


class Site(NamedTuple):
    """Where a call is being lowered."""

    devices: int  # How many XLA's partitioner may spread it over.
    is_export: bool
    device_kind: str | None = None  # The kind of the devices that run it, where JAX tells.


def register_lowering(
    primitive: Primitive, function: Callable[..., Sequence[Array]], platform: str | None = None
) -> None:
    """Lowers `primitive` as the JAX function `function(site, *arrays, **params)`."""

    def rule(context: Any, *arrays: Any, **params: Any) -> Any:
        module = context.module_context
        axes = module.axis_context
        if hasattr(axes, "manual_axes"):
            devices = math.prod(
                n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes
            )
        else:
            devices = getattr(axes, "num_devices", 1)
        site = Site(devices, module.lowering_parameters.for_export, _device_kind(context))
        lower = mlir.lower_fun(lambda *xs: function(site, *xs, **params), multiple_results=True)
        return lower(context, *arrays)

    mlir.register_lowering(primitive, rule, platform=platform)


def kind_on_mesh(aval: Any) -> str | None:
    device = aval.sharding.mesh.abstract_device
    return None if device is None else device.device_kind


def _device_kind(context: Any) -> str | None:
    """Both are in the key of JAX's cache of lowerings."""
    assigned = getattr(context.module_context.axis_context, "device_assignment", None)
    return assigned[0].device_kind if assigned else kind_on_mesh(context.avals_in[0])


@dataclasses.dataclass(frozen=True)
class Layout:
    """An array as the handler reads it, and the order in which the call shows its dimensions.

    XLA partitions the leading dimensions, so heads are shown before tokens. The layout keeps the
    bytes where they are, which makes each transposition free.
    """

    shape: tuple[int, ...]
    dtype: Any
    order: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def minor_to_major(self) -> tuple[int, ...]:
        return tuple(int(axis) for axis in np.argsort(self.order)[::-1])


def custom_call(
    target: str,
    operands: Sequence[tuple[Array, tuple[int, ...]]],
    results: Sequence[Layout],
    sharded_dims: int,
    attributes: dict[str, Any],
) -> list[Array]:
    """Calls `target`. XLA may split the first `sharded_dims` shown dimensions of all alike."""
    layouts = tuple(Layout(x.shape, x.dtype, order) for x, order in operands)
    shown = _call_p.bind(
        *(x.transpose(order) for x, order in operands),
        target=target,
        operands=layouts,
        results=tuple(results),
        sharded_dims=sharded_dims,
        attributes=tuple(attributes.items()),
    )
    return [x.transpose(np.argsort(r.order).tolist()) for x, r in zip(shown, results, strict=True)]


_call_p = Primitive("jax_fattn_call")
_call_p.multiple_results = True


def like(aval: Any, shape: Sequence[int], dtype: Any) -> Any:
    """An abstract array that varies over the same manual axes as `aval`."""
    sharding = aval.sharding.update(spec=jax.P(*(None,) * len(shape)))
    return aval.update(
        shape=tuple(shape), dtype=np.dtype(dtype), weak_type=False, sharding=sharding
    )


@_call_p.def_abstract_eval
def _result_types(query: Any, *_: Any, results: tuple[Layout, ...], **__: Any) -> list[Any]:
    return [like(query, [r.shape[axis] for axis in r.order], r.dtype) for r in results]


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], sharded_dims: int) -> str:
    names = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{i}" for i in itertools.count(1)))
    sizes = {next(names): size for size in operands[0].shape[:sharded_dims]}
    sharded = list(sizes)

    def factors(aval: Any) -> str:
        own = {next(names): size for size in aval.shape[sharded_dims:]}
        sizes.update(own)
        return f"[{', '.join([*sharded, *own])}]"

    inputs, outputs = (", ".join(map(factors, avals)) for avals in (operands, results))
    return (
        f"#sdy.op_sharding_rule<({inputs})->({outputs}) "
        f"{{{', '.join(f'{name}={size}' for name, size in sizes.items())}}} "
        f"need_replication={{{', '.join(list(sizes)[sharded_dims:])}}}, custom>"
    )


def _as_array(numbers: tuple[Any, ...]) -> np.ndarray:
    return np.array(numbers, np.float32 if any(isinstance(x, float) for x in numbers) else np.int64)


def _lower_call(
    context: Any,
    *arrays: Any,
    target: str,
    operands: tuple[Layout, ...],
    results: tuple[Layout, ...],
    sharded_dims: int,
    attributes: tuple[tuple[str, Any], ...],
) -> Any:
    partitioning = None
    if sharded_dims:
        rule = _sharding_rule(context.avals_in, context.avals_out, sharded_dims)
        partitioning = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(sharded_dims)}),
            "sdy.sharding_rule": mlir.ir.Attribute.parse(rule),
        }
    lower = jax.ffi.ffi_lowering(
        target,
        operand_layouts=[layout.minor_to_major for layout in operands],
        result_layouts=[layout.minor_to_major for layout in results],
        extra_attributes=partitioning,
    )
    typed = {k: _as_array(v) if isinstance(v, tuple) else v for k, v in attributes}
    return lower(context, *arrays, **typed)


mlir.register_lowering(_call_p, _lower_call)

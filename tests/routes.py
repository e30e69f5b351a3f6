"""The ways in which a call can be computed, as pytest parameters."""

import contextlib
import dataclasses
from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jax_fattn
from jax_fattn import _native
from jax_fattn._engines import choose
from jax_fattn._engines.hopper import forward
from jax_fattn._ffi import hardware
from tests import stand_in


def _count_hopper_calls():
    return Counter(dict(zip(("forward", "backward"), _native.hopper_calls(), strict=True)))


def _count_portable_calls():
    return Counter(forward=_native.portable_calls(0), backward=_native.portable_calls(1))


@dataclasses.dataclass(frozen=True)
class Route:
    name: str
    implementation: str | None
    needs_gpu: bool = False
    state: dict = dataclasses.field(default_factory=dict, compare=False)

    @property
    def is_fused(self):
        return self.implementation in ("cudnn", "hopper")

    @property
    def is_hopper(self):
        return self.implementation == "hopper"

    @property
    def has_tf32(self):
        return self.needs_gpu

    def attention(self, *args, **kwargs):
        return jax_fattn.attention(*args, **{"implementation": self.implementation} | kwargs)

    def cudnn_plans(self):
        if self.needs_gpu:
            return [problem for problem, _, _ in _native.launched_plans()]
        return stand_in.plans() if self.is_fused else []

    def plans(self):
        """The problems that reached the native handlers. On a GPU, only cuDNN keeps a list."""
        has_list = self.is_fused and not self.needs_gpu
        return self.cudnn_plans() + (sorted(set(stand_in.hopper_calls())) if has_list else [])

    def hopper_calls(self):
        """How many, by direction."""
        if self.needs_gpu:
            return _count_hopper_calls() - self.state["calls"]
        return Counter(x.split()[0] for x in (stand_in.hopper_calls() if self.is_fused else []))

    def portable_calls(self):
        """Those of the above that the portable kernels ran."""
        if self.needs_gpu:
            return _count_portable_calls() - self.state["portable"]
        return Counter(x.split()[0] for x in stand_in.hopper_calls() if "portable" in x)

    def launches(self):
        """Those that went through a handler. A CUDA graph's replays do not."""
        if self.needs_gpu:
            return jax_fattn.plan_cache_info().hits + self.hopper_calls().total()
        return stand_in.launches()

    def ran(self):
        """Pairs of a direction and a fused engine."""
        ran = {(plan.split()[0], "cudnn") for plan in self.cudnn_plans()}
        return ran | {(direction, "hopper") for direction in self.hopper_calls()}

    def assert_ran(self, *directions):
        """Neither a fallback nor another engine may pass for this route's."""
        assert self.ran() == {(x, self.implementation) for x in directions if self.is_fused}

    def poison(self):
        """Leaves NaN in the memory that the next outputs and workspace will be given."""
        if self.needs_gpu:
            blocks = [jnp.full(2**size, 0xFF, jnp.uint8) for size in (26, 22, 20, 18, 16, 14, 12)]
            for block in jax.block_until_ready(blocks):
                block.delete()

    def forget_calls(self):
        if self.needs_gpu:
            self.state["calls"] = _count_hopper_calls()
            self.state["portable"] = _count_portable_calls()
            jax_fattn.clear_plan_cache()
        elif self.is_fused:
            stand_in.forget_calls()

    def as_the_default(self):
        def ask_this_engine(request, ask=choose._ask_engines):
            options = request.options.replace(implementation=self.implementation)
            return ask(request.replace(options=options) if request.hardware else request)

        return mock.patch.object(choose, "_ask_engines", ask_this_engine)

    @contextlib.contextmanager
    def active(self):
        if self is HOPPER and hardware.local_gpu().arch != 90:
            pytest.skip("needs a Hopper GPU")
        self.forget_calls()
        is_stand_in = self.is_fused and not self.needs_gpu
        with stand_in.active() if is_stand_in else contextlib.nullcontext():
            yield self


PLAIN = Route("plain", "xla")  # Differentiated by JAX.
BLOCKWISE = Route("blockwise", None)  # Our primitives, lowered to XLA.
STAND_IN = Route("stand_in", "cudnn")
HOPPER_STAND_IN = Route("hopper_stand_in", "hopper")
CUDNN = Route("cudnn", "cudnn", needs_gpu=True)
HOPPER = Route("hopper", "hopper", needs_gpu=True)


@contextlib.contextmanager
def hopper_at_any_size(is_faster=True):
    """Makes `implementation=None` prefer our own kernels for small problems too."""
    with mock.patch.object(forward, "_is_faster", return_value=is_faster):
        yield


def on(*routes):
    """Runs a test once on each route, which it gets through the `route` fixture."""
    params = [
        pytest.param(route, id=route.name, marks=[pytest.mark.gpu] if route.needs_gpu else [])
        for route in routes
    ]
    return pytest.mark.parametrize("route", params, indirect=True)


every_route = on(PLAIN, BLOCKWISE, STAND_IN, HOPPER_STAND_IN, CUDNN, HOPPER)
primitive_routes = on(BLOCKWISE, STAND_IN, HOPPER_STAND_IN, CUDNN, HOPPER)
fused_routes = on(STAND_IN, HOPPER_STAND_IN, CUDNN, HOPPER)
stand_ins = on(STAND_IN, HOPPER_STAND_IN)
own_routes = on(HOPPER_STAND_IN, HOPPER)
gpu_routes = on(CUDNN, HOPPER)
# For what only cuDNN does: plans, its rewrites, and calls that have no backward.
cudnn_routes = on(STAND_IN, CUDNN)

"""The ways in which a call can be computed, as pytest parameters."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jax_fattn
from jax_fattn import _hardware, _hopper, _native
from tests import stand_in


@dataclasses.dataclass(frozen=True)
class Route:
    name: str
    implementation: str | None
    state: dict = dataclasses.field(default_factory=dict, compare=False)

    @property
    def is_fused(self):
        return self is STAND_IN or self.needs_gpu

    @property
    def needs_gpu(self):
        return self in (CUDNN, HOPPER)

    def plans(self):
        """The problems that reached the native handlers."""
        if self.needs_gpu:
            return [problem for problem, _, _ in _native.cached_plans()]
        return stand_in.plans() if self is STAND_IN else []

    def launches(self):
        """Those that went through a handler. A CUDA graph's replays do not."""
        return sum(jax_fattn.plan_cache_info()[:2]) if self is CUDNN else stand_in.launches()

    def assert_ran(self, *directions):
        """A fallback must not pass for the fused path."""
        ran = {plan.split()[0] for plan in self.plans()}
        if self is HOPPER:
            assert _native.hopper_calls() > self.state["calls"]
            ran.add("backward")
        assert ran == (set(directions) if self.is_fused else set())

    def poison(self):
        """Leaves NaN in the memory that the next outputs and workspace will be given."""
        if self.needs_gpu:
            blocks = [jnp.full(2**size, 0xFF, jnp.uint8) for size in (26, 22, 20, 18, 16, 14, 12)]
            for block in jax.block_until_ready(blocks):
                block.delete()

    def forget_calls(self):
        self.state["calls"] = _native.hopper_calls()
        stand_in.library().clear_plans() if self is STAND_IN else jax_fattn.clear_plan_cache()

    @contextlib.contextmanager
    def active(self):
        self.forget_calls()
        contexts = {STAND_IN: stand_in.active, HOPPER: _hopper_at_any_size}
        with contexts.get(self, contextlib.nullcontext)():
            yield self


PLAIN = Route("plain", "xla")  # Differentiated by JAX.
BLOCKWISE = Route("blockwise", None)  # Our primitives, lowered to XLA.
STAND_IN = Route("stand_in", "cudnn")
CUDNN = Route("cudnn", "cudnn")
HOPPER = Route("hopper", None)  # cuDNN's forward and our own backward.


@contextlib.contextmanager
def _hopper_at_any_size():
    if _hardware.local_gpu().arch != 90:
        pytest.skip("needs a Hopper GPU")
    jax.clear_caches()
    with mock.patch.object(_hopper, "_is_faster", return_value=True):
        yield
    jax.clear_caches()


def on(*routes):
    """Runs a test once on each route, which it gets through the `route` fixture."""
    params = [
        pytest.param(route, id=route.name, marks=[pytest.mark.gpu] if route.needs_gpu else [])
        for route in routes
    ]
    return pytest.mark.parametrize("route", params, indirect=True)


every_route = on(PLAIN, BLOCKWISE, STAND_IN, CUDNN)
primitive_routes = on(BLOCKWISE, STAND_IN, CUDNN)
fused_routes = on(STAND_IN, CUDNN)
gpu_route = on(CUDNN)

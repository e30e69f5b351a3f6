"""The ways in which a call can be computed, as pytest parameters."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jax_fattn
from jax_fattn import _native
from tests import stand_in


@dataclasses.dataclass(frozen=True)
class Route:
    name: str
    implementation: str | None

    @property
    def is_fused(self):
        return self.implementation == "cudnn"

    def plans(self):
        """The problems that reached the native handlers."""
        if self is CUDNN:
            return [problem for problem, _, _ in _native.cached_plans()]
        return stand_in.plans() if self is STAND_IN else []

    def launches(self):
        """Those that went through a handler. A CUDA graph's replays do not."""
        return sum(jax_fattn.plan_cache_info()[:2]) if self is CUDNN else stand_in.launches()

    def assert_ran(self, *directions):
        """A fallback must not pass for the fused path."""
        ran = {plan.split()[0] for plan in self.plans()}
        assert ran == (set(directions) if self.is_fused else set())

    def poison(self):
        """Leaves NaN in the memory that the next outputs and workspace will be given."""
        if self is CUDNN:
            blocks = [jnp.full(2**size, 0xFF, jnp.uint8) for size in (26, 22, 20, 18, 16, 14, 12)]
            for block in jax.block_until_ready(blocks):
                block.delete()

    @contextlib.contextmanager
    def active(self):
        jax_fattn.clear_plan_cache()
        with stand_in.active() if self is STAND_IN else contextlib.nullcontext():
            yield self


PLAIN = Route("plain", "xla")  # Differentiated by JAX.
BLOCKWISE = Route("blockwise", None)  # Our primitives, lowered to XLA.
STAND_IN = Route("stand_in", "cudnn")
CUDNN = Route("cudnn", "cudnn")


def on(*routes):
    """Runs a test once on each route, which it gets through the `route` fixture."""
    params = [
        pytest.param(route, id=route.name, marks=[pytest.mark.gpu] if route is CUDNN else [])
        for route in routes
    ]
    return pytest.mark.parametrize("route", params, indirect=True)


every_route = on(PLAIN, BLOCKWISE, STAND_IN, CUDNN)
primitive_routes = on(BLOCKWISE, STAND_IN, CUDNN)
fused_routes = on(STAND_IN, CUDNN)
gpu_route = on(CUDNN)

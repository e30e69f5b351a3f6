"""The ways in which a call can be computed, as pytest parameters."""

import contextlib
import dataclasses
from collections import Counter

import jax
import jax.numpy as jnp
import pytest

import jax_fattn
from jax_fattn import _native
from jax_fattn._engines import tuning
from jax_fattn._engines.plan import OWN_ENGINES
from jax_fattn._ffi import hardware
from tests.support import stand_in

# A call launches one of these, and a backward may launch others after it.
_DIRECTIONS = {
    **dict.fromkeys(("hopper_forward", "hopper_forward_8_bits", "hopper_decode"), "forward"),
    **dict.fromkeys(("portable_forward", "portable_decode"), "forward"),
    **dict.fromkeys(("hopper_backward", "portable_dquery", "portable_backward"), "backward"),
    **{f"portable_short_{x}": x for x in ("forward", "backward")},
    **{f"hopper_{x}_{y}": y for x in ("latent", "block") for y in ("forward", "backward")},
    **{f"{engine}_tangent": "tangent" for engine in OWN_ENGINES},
    **{f"{engine}_tdquery": "second" for engine in OWN_ENGINES},
}


def own_engine():
    return "hopper" if hardware.local_gpu().arch == 90 else "portable"


def tuned(*tilings, **choices):
    return tuning.use(tuning.Tuning(tilings=tilings, **choices))


@dataclasses.dataclass(frozen=True)
class Route:
    name: str
    implementation: str | None
    needs_gpu: bool = False
    stands_in_for: hardware.Hardware = stand_in.H100
    state: dict = dataclasses.field(default_factory=dict, compare=False)

    @property
    def is_fused(self):
        return self.implementation in ("cudnn", *OWN_ENGINES)

    @property
    def is_hopper(self):
        return self.implementation == "hopper"

    @property
    def is_own(self):
        return self.implementation in OWN_ENGINES

    @property
    def decoding_kernel(self):
        return f"{self.implementation}_decode"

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
        return self.cudnn_plans() + (sorted(set(stand_in.own_calls())) if has_list else [])

    def kernels(self):
        """How often each of our own kernels was launched."""
        if self.needs_gpu:
            return Counter(_native.count_launches()) - self.state["launches"]
        return Counter(x.split()[-1] for x in (stand_in.own_launches() if self.is_fused else []))

    def own_calls(self, engine=""):
        """How many ran in each direction."""
        kernels = (x for x in self.kernels().elements() if x.startswith(engine))
        return Counter(_DIRECTIONS[x] for x in kernels if x in _DIRECTIONS)

    def launches(self):
        """Those that went through a handler. A CUDA graph's replays do not."""
        if self.needs_gpu:
            return jax_fattn.plan_cache_info().hits + self.own_calls().total()
        return stand_in.launches()

    def ran(self):
        """Pairs of a direction and a fused engine."""
        ran = {(plan.split()[0], "cudnn") for plan in self.cudnn_plans()}
        return ran | {(x, engine) for engine in OWN_ENGINES for x in self.own_calls(engine)}

    def assert_ran(self, *directions):
        """Neither a fallback nor another engine may pass for this route's.

        "hopper" takes whichever of our own kernels are the faster.
        """
        engines = set(OWN_ENGINES if self.is_hopper else [self.implementation])
        assert {x for x, _ in self.ran()} == set(directions if self.is_fused else ())
        assert {x for _, x in self.ran()} | {x.split("_")[0] for x in self.kernels()} <= engines

    def poison(self):
        """Leaves NaN in the memory that the next outputs and workspace will be given."""
        if self.needs_gpu:
            blocks = [jnp.full(2**size, 0xFF, jnp.uint8) for size in (26, 22, 20, 18, 16, 14, 12)]
            for block in jax.block_until_ready(blocks):
                block.delete()

    def forget_calls(self):
        if self.needs_gpu:
            self.state["launches"] = Counter(_native.count_launches())
            jax_fattn.clear_plan_cache()
        elif self.is_fused:
            stand_in.forget_calls()

    def as_the_default(self):
        return tuned(engine=self.implementation)

    def on_this_gpu(self):
        return {"hopper": HOPPER, "portable": PORTABLE}[own_engine()] if self is OWN else self

    @contextlib.contextmanager
    def active(self):
        if self is HOPPER and hardware.local_gpu().arch != 90:
            pytest.skip("needs a Hopper GPU")
        self.forget_calls()
        is_stand_in = self.is_fused and not self.needs_gpu
        with stand_in.active(self.stands_in_for) if is_stand_in else contextlib.nullcontext():
            yield self


PLAIN = Route("plain", "xla")  # Differentiated by JAX.
BLOCKWISE = Route("blockwise", None)  # Our primitives, lowered to XLA.
STAND_IN = Route("stand_in", "cudnn")
HOPPER_STAND_IN = Route("hopper_stand_in", "hopper")
PORTABLE_STAND_IN = Route("portable_stand_in", "portable", stands_in_for=stand_in.A100)
PORTABLE = Route("portable", "portable", needs_gpu=True)
CUDNN = Route("cudnn", "cudnn", needs_gpu=True)
HOPPER = Route("hopper", "hopper", needs_gpu=True)
OWN = Route("own", None, needs_gpu=True)  # It becomes HOPPER, or on another GPU PORTABLE.


def on(*routes):
    """Runs a test once on each route, which it gets through the `route` fixture."""
    params = [
        pytest.param(route, id=route.name, marks=[pytest.mark.gpu] if route.needs_gpu else [])
        for route in routes
    ]
    return pytest.mark.parametrize("route", params, indirect=True)


every_route = on(PLAIN, BLOCKWISE, STAND_IN, HOPPER_STAND_IN, CUDNN, OWN)
primitive_routes = on(BLOCKWISE, STAND_IN, HOPPER_STAND_IN, CUDNN, OWN)
fused_routes = on(STAND_IN, HOPPER_STAND_IN, CUDNN, OWN)
stand_ins = on(STAND_IN, HOPPER_STAND_IN)
own_routes = on(HOPPER_STAND_IN, OWN)
gpu_routes = on(CUDNN, OWN)
# For what only cuDNN does: plans, its rewrites, and calls that have no backward.
cudnn_routes = on(STAND_IN, CUDNN)

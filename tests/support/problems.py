"""A problem with what the tests expect of its kernels, and its check on a route."""

import dataclasses
import functools
import hashlib

import jax
import numpy as np

from jax_fattn._check import case
from jax_fattn._check.case import packing
from jax_fattn._check.drawn import Scope, drawn_case

__all__ = ["Case", "drawn", "drawn_mask", "packing"]

_last = {}


def remembered(compute, case, *inputs):
    """A reference is slow, and the next test often needs the same one for another route."""
    leaves, tree = jax.tree.flatten(inputs)
    texts = [f"{case.describe()} {tree} {id(case.functions)}", *(f"{np.shape(x)}" for x in leaves)]
    key = hashlib.sha256(
        b"".join([repr(texts).encode(), *(np.asarray(x).tobytes() for x in leaves)])
    )
    if _last.get("key") != key.digest():
        # The case is kept, so that no other functions get the id of its own.
        _last.update(value=compute(), key=key.digest(), case=case)
    return _last["value"]


@dataclasses.dataclass(frozen=True)
class Case(case.Case):
    kernel: str = ""  # Words that cuDNN's plans must hold, or must lack if they begin with "-".
    forward_kernel: str = ""  # Words that one of the forward's plans must hold.

    def reference(self, step, *inputs):
        def compute():
            made = case.Case.reference(self, step, *inputs)
            made._results_and_spreads = functools.cache(made._results_and_spreads)
            return made

        return compute() if self.dropout else remembered(compute, self, *inputs)

    def compare(self, step, arrays, data, cotangents):
        assert self.mismatches(step, arrays, data, cotangents) == []

    def check(self, route):
        route.forget_calls()
        arrays, data, cotangents = self.inputs()
        # Dropout takes several runs, and XLA's recording of the second would launch every branch.
        unrecorded = {"xla_gpu_enable_command_buffer": ""} if self.kernel and self.dropout else None
        train = jax.jit(lambda *x: self.train(*x), static_argnums=3, compiler_options=unrecorded)

        def step(arrays):
            inputs = jax.block_until_ready(jax.device_put((arrays, data, cotangents)))
            route.poison()
            return train(*inputs, route.implementation)

        is_exact = jax.config.jax_default_matmul_precision == "highest"
        case = dataclasses.replace(
            self,
            has_tf32=route.has_tf32 and not is_exact,
            has_rounded_delta=route.implementation == "cudnn",
        )
        case.compare(step, arrays, data, cotangents)
        route.assert_ran("forward", "backward")
        self.assert_kernels(route)

    def check_forward(self, route):
        route.forget_calls()
        arrays, data, cotangents = self.inputs()
        attend = jax.jit(lambda *x: self.results(*x, implementation=route.implementation))

        def step(arrays):
            inputs = jax.block_until_ready(jax.device_put((arrays, data)))
            route.poison()
            return attend(*inputs)

        self.compare(step, arrays, data, cotangents)
        route.assert_ran("forward")

    def assert_kernels(self, route):
        if route.implementation == "cudnn":
            plans = [plan.split() for plan in route.cudnn_plans()]
            for word in self.kernel.split():
                wanted = not word.startswith("-")
                assert all(
                    any(w.startswith(word.lstrip("-")) for w in p) == wanted for p in plans
                ), plans
            forwards = [set(plan) for plan in plans if "forward" in plan]
            assert any(plan >= set(self.forward_kernel.split()) for plan in forwards), plans


def drawn(seed, **scope):
    return Case(**vars(drawn_case(seed, Scope(**scope))))


def drawn_mask(seed, longest=700):
    scope = {"longest": (longest, longest), "sizes": (64, 64, 128, 40), "groups": (1, 2, 5)}
    return drawn(seed, **scope, option_share=1.5, is_masked=True)

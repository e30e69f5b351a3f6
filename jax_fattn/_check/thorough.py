"""Checks many problems on every engine and device, and prints what a bug report needs."""

import collections
import concurrent.futures
import functools
import os
import time
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fattn._api.explain import explain_calls
from jax_fattn._check.case import Case
from jax_fattn._problem import Implementation
from jax_fattn._problem.errors import FallbackWarning

_SECONDS_UNTIL_HUNG = 240
_XLA_FOR_ONE_IN = 8  # It is the same on every GPU, and the slowest to compile.


class Check(NamedTuple):
    case: Case
    implementation: Implementation
    engines: str
    device: Any

    def __str__(self) -> str:
        return f"{self.engines} on device {self.device.id}, {self.case.describe()}"


def _engines(case: Case, implementation: Implementation) -> str | None:
    """None where the call would be refused."""
    step = functools.partial(case.train, implementation=implementation)
    (found,) = explain_calls(step, *case.inputs())
    if found.forward_engine is None or (found.reasons and implementation in ("cudnn", "hopper")):
        return None
    return " then ".join(filter(None, (found.forward_engine, found.backward_engine)))


def plan_checks(cases: Sequence[Case], devices: Sequence[Any]) -> list[Check]:
    """Each distinct choice of engines, the default's first."""
    checks = []
    for index, case in enumerate(cases):
        wanted: list[Implementation] = [None, "cudnn", "hopper"]
        wanted += ["xla"] if index % _XLA_FOR_ONE_IN == 0 else []
        choices: dict[str, Implementation] = {}
        for implementation in wanted:
            if engines := _engines(case, implementation):
                choices.setdefault(engines, implementation)
        checks += [Check(case, x, engines, d) for engines, x in choices.items() for d in devices]
    return checks


def _run(check: Check) -> list[str]:
    try:
        # The reference is exact, which float32 products by default are not.
        with jax.default_matmul_precision("highest" if check.case.dtype == jnp.float32 else None):
            return check.case.check_on(check.device, check.implementation)
    except Exception as error:
        return [f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"]


def _is_alive(device: Any) -> bool:
    try:
        return bool(jax.device_put(1.0, device) + 1 == 2)
    except jax.errors.JaxRuntimeError:
        return False


def run_checks(checks: Sequence[Check], jobs: int) -> bool:
    """Whether all passed. Threads serve to compile side by side."""
    warnings.simplefilter("ignore", FallbackWarning)
    start = time.monotonic()
    passed = collections.Counter(dict.fromkeys((check.engines for check in checks), 0))
    pool = concurrent.futures.ThreadPoolExecutor(jobs)
    futures = [pool.submit(_run, check) for check in checks]
    for done, (check, future) in enumerate(zip(checks, futures, strict=True)):
        if done and done % 25 == 0:
            print(f"{done} done after {time.monotonic() - start:.0f} s", flush=True)
        try:
            faults = future.result(_SECONDS_UNTIL_HUNG)
        except TimeoutError:
            print(f"HUNG: {check}. With --jobs 1, that is sure to be the cause.", flush=True)
            os._exit(1)  # A thread that waits for the GPU cannot be joined.
        if not faults:
            passed[check.engines] += 1
            continue
        print(f"FAILED: {check}", *faults, sep="\n  ", flush=True)
        if not _is_alive(check.device):
            print("The device has faulted, so the rest cannot run. --jobs 1 finds the cause.")
            break
    pool.shutdown(cancel_futures=True)
    totals = collections.Counter(check.engines for check in checks)
    for engines, count in sorted(passed.items()):
        print(f"{engines}: {count} of {totals[engines]} passed")
    problems = len({check.case.name for check in checks})
    print(f"{len(checks)} checks of {problems} problems took {time.monotonic() - start:.0f} s.")
    return passed.total() == len(checks)

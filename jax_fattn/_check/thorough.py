"""Checks many problems on every engine and device, and prints what a bug report needs."""

import collections
import concurrent.futures
import dataclasses
import functools
import multiprocessing
import os
import time
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fattn._api.explain import explain_calls
from jax_fattn._check.case import Case
from jax_fattn._engines.plan import Implementation
from jax_fattn._problem.errors import FallbackWarning

_SECONDS_UNTIL_HUNG = 240
_FAULTED = "The process is broken, so the rest cannot run. --jobs 1 finds the cause for sure."
_XLA_FOR_ONE_IN = 8  # It is the same on every GPU, and the slowest to compile.


class Check(NamedTuple):
    case: Case
    implementation: Implementation
    engines: str
    platform: str
    device: int  # Its place among the local ones, which is the same in every process.

    def __str__(self) -> str:
        return f"{self.engines} on device {self.device}, {self.case.describe()}"


def _engines(case: Case, implementation: Implementation) -> str | None:
    """Gives None where the call would be refused."""
    step = functools.partial(case.train, implementation=implementation)
    (found,) = explain_calls(step, *case.inputs())
    if found.forward_engine is None or (found.reasons and implementation not in (None, "xla")):
        return None
    return " then ".join(filter(None, (found.forward_engine, found.backward_engine)))


def plan_checks(cases: Sequence[Case], devices: Sequence[Any]) -> list[Check]:
    """Each distinct choice of engines, the default's first."""
    checks = []
    for index, case in enumerate(cases):
        wanted: list[Implementation] = [None, "cudnn", "hopper", "portable"]
        wanted += ["xla"] if index % _XLA_FOR_ONE_IN == 0 else []
        choices: dict[str, Implementation] = {}
        for implementation in wanted:
            if engines := _engines(case, implementation):
                choices.setdefault(engines, implementation)
        for engines, implementation in choices.items():
            checks += [
                Check(case, implementation, engines, x.platform, i) for i, x in enumerate(devices)
            ]
    return checks


def _run(check: Check) -> list[str]:
    device = jax.local_devices(backend=check.platform)[check.device]
    warnings.simplefilter("ignore", FallbackWarning)
    try:
        is_exact = check.case.dtype == jnp.float32 and not check.case.has_tf32
        with jax.default_matmul_precision("highest" if is_exact else None):
            case = dataclasses.replace(check.case, has_rounded_delta="cudnn" in check.engines)
            return case.check_on(device, check.implementation)
    except Exception as error:
        message = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
        return [message] if _is_alive(device) else [message, _FAULTED]


def _is_alive(device: Any) -> bool:
    try:
        return bool(jax.device_put(1.0, device) + 1 == 2)
    except jax.errors.JaxRuntimeError:
        return False


def run_checks(checks: Sequence[Check], jobs: int) -> bool:
    """Whether all passed."""
    start = time.monotonic()
    passed = collections.Counter(dict.fromkeys((check.engines for check in checks), 0))
    # Processes, since threads wait for each other inside the compilers.
    pool: concurrent.futures.Executor = concurrent.futures.ThreadPoolExecutor(1)
    if jobs > 1:
        pool = concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    futures = [pool.submit(_run, check) for check in checks]
    for done, (check, future) in enumerate(zip(checks, futures, strict=True)):
        if done and done % 25 == 0:
            print(f"{done} done after {time.monotonic() - start:.0f} s", flush=True)
        try:
            faults = future.result(_SECONDS_UNTIL_HUNG)
        except concurrent.futures.BrokenExecutor:
            faults = ["A process crashed.", _FAULTED]
        except TimeoutError:
            print(f"HUNG: {check}. With --jobs 1, that is sure to be the cause.", flush=True)
            for worker in multiprocessing.active_children():
                worker.kill()
            os._exit(1)  # A thread that waits for the GPU cannot be joined.
        if not faults:
            passed[check.engines] += 1
            continue
        print(f"FAILED: {check}", *faults, sep="\n  ", flush=True)
        if _FAULTED in faults:
            break
    pool.shutdown(cancel_futures=True)
    totals = collections.Counter(check.engines for check in checks)
    for engines, count in sorted(passed.items()):
        print(f"{engines}: {count} of {totals[engines]} passed")
    problems = len({check.case.name for check in checks})
    print(f"{len(checks)} checks of {problems} problems took {time.monotonic() - start:.0f} s.")
    return passed.total() == len(checks)

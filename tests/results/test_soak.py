"""The soak's own workings. `python -m tests.soak` runs it."""

import dataclasses

import jax
import numpy as np
import pytest

from jax_fattn._check.serving import ServingCase
from jax_fattn._engines.xla import engine as xla
from tests.soak import check
from tests.soak.problems import problem
from tests.support.helpers import run_python
from tests.support.server_steps import ServerStep

TRAINING, SERVING = 1, 2  # Small programs.


@pytest.mark.parametrize("kind", [ServingCase, ServerStep])
def test_every_option_is_drawn(kind):
    drawn = [x for x in (problem(seed, 0) for seed in range(500)) if issubclass(kind, type(x))]
    fields = [field.name for field in dataclasses.fields(kind)]
    constant = {name for name in fields if len({repr(getattr(x, name, None)) for x in drawn}) == 1}
    constant -= {"has_rounded_delta"}  # It follows the engine that runs.
    if kind is ServingCase:  # A ServerStep draws the options of pages.
        constant -= {"page_size", "stored", "shares_pool", "has_tree"}
    assert constant <= {"edit", "query_size", "has_room"}


@pytest.mark.parametrize("seed", [TRAINING, SERVING])
def test_problems_differ_and_share_one_program(seed):
    with jax.numpy_rank_promotion("allow"):
        program = check.Program(seed)
        errors, bounds = np.transpose([program.errors(problem(seed, x))["out"] for x in range(3)])
    assert program.run._cache_size() == 1
    assert len(np.unique(bounds)) == 3 and all(errors < bounds)


def test_a_wrong_answer_is_reported(monkeypatch):
    real = xla.forward
    monkeypatch.setattr(xla, "forward", lambda *x: (real(*x)[0] * 1.1, real(*x)[1]))
    jax.clear_caches()
    with jax.numpy_rank_promotion("allow"):
        (fault,) = check.check(SERVING, 1).faults
    assert f"program {SERVING}, problem 0: out" in fault


def test_a_problem_cannot_borrow_the_bound_of_another(monkeypatch):
    errors = iter([{"out": (2.0, 1.0)}, {"out": (2.0, 4.0)}])
    monkeypatch.setattr(check.Program, "errors", lambda self, case: next(errors))
    with jax.numpy_rank_promotion("allow"):
        (fault,) = check.check(SERVING, 2).faults
    assert fault.endswith("problem 0: out has 2.00 of its bound")


def test_an_error_of_nan_is_a_fault(monkeypatch):
    monkeypatch.setattr(check.Program, "errors", lambda *_: {"out": (np.nan, 1.0)})
    with jax.numpy_rank_promotion("allow"):
        assert len(check.check(SERVING, 1).faults) == 1


def test_from_the_command_line():
    flags = "--seeds", TRAINING, SERVING, "--each", 2, "--jobs", 1
    assert "4 problems, 0 faults" in run_python("-m", "tests.soak", *flags, JAX_PLATFORMS="cpu")

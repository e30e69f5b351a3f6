import inspect
import typing

import pytest

import jax_fattn
from tests.support.helpers import ROOT, run_python


@pytest.mark.parametrize("name", ["attention", "ragged_attention", "paged_attention"])
def test_every_overload_takes_every_argument(name):
    function = getattr(jax_fattn, name)
    expected = list(inspect.signature(function).parameters)
    overloads = typing.get_overloads(function)
    assert len(overloads) >= 3
    for overload in overloads:
        *named, keywords = inspect.signature(overload).parameters.values()
        (shared,) = typing.get_args(keywords.annotation)
        assert sorted([*(x.name for x in named), *shared.__annotations__]) == sorted(expected)


@pytest.mark.slow
def test_a_type_checker_knows_an_array_from_a_tuple(tmp_path):
    flags = "--warn-unused-ignores", "--follow-imports=silent", f"--cache-dir={tmp_path}"
    program = ROOT / "tests" / "programs" / "typed_calls.py"
    assert "Success" in run_python("-m", "mypy", "--config-file=", *flags, program)

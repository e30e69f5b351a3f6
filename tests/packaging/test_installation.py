import ctypes
import dataclasses
import functools
import re
from unittest import mock

import jax
import pytest

from jax_fattn import _native
from jax_fattn.__main__ import main
from jax_fattn._api import explain
from jax_fattn._check import thorough, timing
from jax_fattn._check.problems import problems
from jax_fattn._check.serving import ServingCase
from jax_fattn._engines.xla import engine as xla
from jax_fattn._ffi import targets
from tests.support import stand_in
from tests.support.helpers import run_python
from tests.support.routes import STAND_IN, on


@pytest.mark.parametrize("version", [(0, 999), (0, 0), (9, 0)], ids=str)
def test_an_ffi_version_that_jaxlib_does_not_take_is_explained(version, monkeypatch):
    flags = "-shared", "-fPIC", f"-DMAJOR={version[0]}", f"-DMINOR={version[1]}"
    source = ["tests/native/other_ffi_version.cc"]
    library = ctypes.CDLL(stand_in.compile_native(f"ffi{version}.so", source, *flags))
    handlers = {"jax_fattn_forward_v1": {"execute": jax.ffi.pycapsule(library.handler)}}
    monkeypatch.setattr(_native, "handlers", lambda: handlers)
    with pytest.raises(ImportError, match=r"FFI version .* does not take.*upgrade jax_fattn"):
        targets.register_targets()


def test_the_self_check_without_a_gpu():
    flags = "--thorough", "--only", "very negative", "--jobs", 2
    printed = run_python("-m", "jax_fattn", *flags, JAX_PLATFORMS="cpu")
    assert "xla then xla: 1 of 1 passed" in printed and "OK:" in printed


@pytest.mark.gpu
def test_the_self_check_on_a_gpu():
    printed = run_python("-m", "jax_fattn")
    assert all(word in printed for word in ("plan: backward", "libcudnn.so", "libnvrtc.so", "OK:"))


def test_the_thorough_check_has_about_a_hundred_problems_with_every_option():
    cases = problems()
    assert len({case.name for case in cases}) == len(cases) in range(90, 120)
    for field in dataclasses.fields(ServingCase):
        values = {str(getattr(case, field.name, field.default)) for case in cases}
        assert len(values) > 1 or field.name == "has_rounded_delta", field.name  # The engine's.


@on(STAND_IN)
def test_the_thorough_check_times_each_engine(route, capsys):
    calls = [x._replace(rows=1, tokens=256, heads=(1, 1), size=8) for x in timing.CALLS[-2:]]
    with mock.patch.object(explain, "_gpu_for", return_value=stand_in.H100):
        timing.report("a stand-in", calls=calls)
    header, _, masked, decoding = (x for x in capsys.readouterr().out.splitlines() if "|" in x)
    assert header == "| Call | default | hopper | portable | cudnn |"
    assert len(re.findall(r"\| \d+\.\d+ / \d+\.\d+ ", masked)) == 4
    assert len(re.findall(r"\| \d+\.\d+ ", decoding)) == 4
    assert {x for _, x in route.ran()} == {"hopper", "portable", "cudnn"}


@on(STAND_IN)
def test_the_thorough_check_runs_each_engine_on_each_device(route, capsys):
    cases = [case for case in problems() if case.name in ("float16", "key bias", "paged")]
    with mock.patch.object(explain, "_gpu_for", return_value=stand_in.H100):
        checks = thorough.plan_checks(cases, jax.devices("cpu")[:2])
    assert thorough.run_checks(checks, jobs=1)
    assert capsys.readouterr().out.splitlines()[:7] == [
        "cudnn: 2 of 2 passed",
        "cudnn then cudnn: 4 of 4 passed",
        "hopper: 2 of 2 passed",
        "hopper then hopper: 4 of 4 passed",
        "portable: 2 of 2 passed",
        "portable then portable: 4 of 4 passed",
        "xla then xla: 2 of 2 passed",
    ]
    assert route.own_calls() == {"forward": 12, "backward": 8}
    assert any("pages=" in plan for plan in route.plans())


@pytest.mark.parametrize("name", ["key bias", "FP8 with lengths", "decoding one head"])
def test_the_thorough_check_reports_a_wrong_result(name, capsys, monkeypatch):
    assert main(["--thorough", "--only", name, "--jobs", "1"]) == 0

    def spoiled(real, *arguments):
        out, *others = real(*arguments)
        return out * 1.2, *others

    for function in (xla.forward, xla.forward_with_remainders):
        monkeypatch.setattr(xla, function.__name__, functools.partial(spoiled, function))
    jax.clear_caches()
    assert main(["--thorough", "--only", name, "--jobs", "1"]) == 1
    monkeypatch.undo()
    jax.clear_caches()
    assert re.search(
        f"FAILED: xla.* on device 0, {name}: (.*\n)+  out is off", capsys.readouterr().out
    )


@pytest.mark.parametrize(
    "argv", [["--only", "paged"], ["--thorough", "--only", "no such"], ["--jobs", "0"]]
)
def test_bad_flags_are_named(argv, capsys):
    with pytest.raises(SystemExit):
        main(argv)
    assert f"error: {argv[-2]}" in capsys.readouterr().err

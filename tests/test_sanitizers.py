import itertools
import re
import shutil
import subprocess

import pytest

from jax_fattn import _hardware
from tests.helpers import python_command


def run_small_calls(engine, size, *wrapper):
    if engine == "hopper" and _hardware.local_gpu().arch != 90:
        pytest.skip("needs a Hopper GPU")
    # With XLA's pool, an access past a buffer would land in another and go unseen.
    command = python_command(
        "-m", "tests.programs.small_calls", engine, size, XLA_PYTHON_CLIENT_ALLOCATOR="platform"
    )
    # `timeout` also ends the wrapper's child, which would otherwise keep the GPU busy.
    command["args"] = ["timeout", "--signal", "KILL", "120", *wrapper, *command["args"]]
    done = subprocess.run(**command, capture_output=True)
    assert done.returncode == 0, done.stdout[:6000] + done.stderr[-2000:]
    assert " plans, " in done.stdout and not re.search("^0 plans", done.stdout, re.MULTILINE)
    assert (" 0 own backwards" in done.stdout) == (engine == "cudnn")


@pytest.mark.gpu
def test_hostile_indices_do_not_hang_cudnn():
    run_small_calls("cudnn", 64)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize(
    ("tool", "engine", "size"),
    [
        ("memcheck", "cudnn", 64),
        *itertools.product(("memcheck", "racecheck"), ["hopper"], (64, 128)),
    ],
)
def test_compute_sanitizer_finds_nothing(tool, engine, size):
    flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    flags += ["--kernel-name", "kns=hopper_"] if tool == "racecheck" else []
    run_small_calls(engine, size, "compute-sanitizer", *flags)

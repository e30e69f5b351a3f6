import itertools
import re
import shutil
import subprocess

import pytest

from tests.support.helpers import python_command, run_python
from tests.support.routes import OWN, on, own_engine

RAN = {
    "cudnn": r"^[1-9]\d* plans, own calls \{{\}}",
    "own": r"^0 plans, own calls (?=.*'{0}_forward')(?=.*'{0}_backward')",
    "short": r"^0 plans, own calls (?=.*'{0}_decode')(?=.*'portable_short_backward')",
    "sliced": r"^0 plans, own calls (?=.*'{0}_forward')(?=.*'{0}_(backward|dkeys)')",
    "listed": r"^0 plans, own calls (?=.*'hopper_latent_backward')(?=.*'hopper_block_backward')",
    "eight_bit": r"^0 plans, own calls (?=.*'hopper_forward_8_bits')",
    "tangent": r"^0 plans, own calls (?=.*'{0}_tangent')(?=.*'{0}_tdquery')",
}


@pytest.mark.gpu
@pytest.mark.slow
def test_hostile_indices_do_not_hang_cudnn():
    output = run_python(
        "-m", "tests.programs.small_calls", "cudnn", 64, XLA_PYTHON_CLIENT_ALLOCATOR="platform"
    )
    assert re.search(RAN["cudnn"].format(), output, re.MULTILINE)


@pytest.mark.slow
@on(OWN)
def test_no_load_leaves_an_array_at_the_edge_of_memory(route):
    """The TMA's accesses for clipped tokens are real, and memcheck sees only those that fault."""
    output = run_python(
        "-m", "tests.programs.edges_of_memory", XLA_PYTHON_CLIENT_ALLOCATOR="platform"
    )
    assert re.search(RAN["own"].format(own_engine()), output, re.MULTILINE)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize(
    ("tool", "kind", "size"),
    [
        ("memcheck", "cudnn", 64),
        *itertools.product(("memcheck", "racecheck"), ["own"], (64, 128)),
        *itertools.product(
            ("memcheck", "racecheck"), ["short", "tangent", "sliced", "listed", "eight_bit"], [None]
        ),
    ],
)
@pytest.mark.slow
def test_compute_sanitizer_finds_nothing(tool, kind, size, tmp_path):
    if kind in ("listed", "eight_bit") and own_engine() != "hopper":
        pytest.skip("needs a Hopper GPU")
    flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    # Version 2025.3 often crashes while it follows the compilers that XLA starts.
    flags += ["--target-processes", "application-only"]
    flags += ["--kernel-name", "regex=hopper_|portable_|decoding_"] if tool == "racecheck" else []
    # With XLA's pool, an access past a buffer would land in another and go unseen.
    program = (
        ["tests.programs.small_calls", kind, size] if size else [f"tests.programs.{kind}_calls"]
    )
    command = python_command("-m", *program, XLA_PYTHON_CLIENT_ALLOCATOR="platform")
    command["args"] = ["compute-sanitizer", *flags, *command["args"]]
    # Not a pipe, which a program that outlives the tool would hold open.
    with open(tmp_path / "log", "w") as log:
        done = subprocess.run(**command, stdout=log, stderr=log, timeout=430)
    output = (tmp_path / "log").read_text()
    assert done.returncode == 0 and re.search(r"SUMMARY: 0 (errors|hazards)", output), output[:8000]
    assert re.search(RAN[kind].format(own_engine()), output, re.MULTILINE), output[:8000]

import shutil
import subprocess

import pytest

from tests.helpers import python_command


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize(
    "options", ["--tool memcheck", "--tool racecheck --kernel-name kns=hopper_"], ids=str
)
def test_compute_sanitizer_finds_nothing(options):
    # With XLA's pool, an access past a buffer would land in another and go unseen.
    command = python_command(
        "-m", "tests.programs.small_calls", XLA_PYTHON_CLIENT_ALLOCATOR="platform"
    )
    flags = [*options.split(), "--error-exitcode", "1", "--report-api-errors", "no"]
    command["args"] = ["compute-sanitizer", *flags, *command["args"]]
    done = subprocess.run(**command, capture_output=True)
    assert done.returncode == 0, done.stdout[:6000] + done.stderr[-2000:]
    assert " plans, " in done.stdout and "\n0 plans" not in done.stdout

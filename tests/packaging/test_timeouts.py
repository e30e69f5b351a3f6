"""The suite's own settings: a hung kernel must fail the run, and not stall it."""

import subprocess
import sys

from tests.support.helpers import ROOT

WAITS_IN_NATIVE_CODE = """
import ctypes

def test_deadlock():
    mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)
"""


def test_a_hang_in_native_code_fails_once_and_is_named(tmp_path):
    (tmp_path / "test_hang.py").write_text(WAITS_IN_NATIVE_CODE)
    settings = ROOT / "pyproject.toml"
    arguments = ["-c", settings, "--rootdir=.", "-n1", "--dist=loadgroup", "--timeout=1"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments, "test_hang.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 1
    assert done.stdout.count("FAILED test_hang.py::test_deadlock") == 1

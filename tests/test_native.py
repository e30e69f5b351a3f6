import subprocess

import pytest

from tests import stand_in


@pytest.mark.parametrize("name", ["plan_cache_test", "schedule_test", "slicing_test"])
def test_native_unit_tests(name):
    sources = [
        f"tests/native/{name}.cc",
        *(f"xla_ffi/{x}.cc" for x in ("call", "problem", "slicing")),
    ]
    subprocess.run(stand_in.compile_native(name, sources, "-pthread"), check=True)

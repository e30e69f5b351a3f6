import subprocess

import pytest

from tests.support import stand_in

SOURCES = {
    "disk_cache_test": ["xla_ffi/runtime/disk_cache.cc"],
    "plan_cache_test": ["xla_ffi/cudnn/problem.cc"],
    "schedule_test": [],
    "slicing_test": ["xla_ffi/cudnn/problem.cc", "xla_ffi/cudnn/slicing.cc"],
}


@pytest.mark.parametrize("name", SOURCES)
def test_native_unit_tests(name):
    sources = [f"tests/native/{name}.cc", *SOURCES[name]]
    subprocess.run(stand_in.compile_native(name, sources, "-pthread"), check=True)

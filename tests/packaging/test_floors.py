"""Includes go down only. For Python, import-linter holds the same rule."""

import re

from tests.support.helpers import ROOT

MAY_INCLUDE = {
    "handlers": {"cudnn", "launch", "runtime", "kernels"},
    "cudnn": {"runtime", "kernels"},
    "launch": {"runtime", "kernels"},
    "runtime": set(),
    "kernels": set(),
}
SOURCES = {
    path.relative_to(ROOT / "xla_ffi"): path.read_text()
    for path in ROOT.glob("xla_ffi/*/**/*.[ch]*")
}


def files_with(pattern):
    return {str(path) for path, text in SOURCES.items() if re.search(pattern, text)}


def test_native_floors():
    assert {path.parts[0] for path in SOURCES} == set(MAY_INCLUDE)
    for path, text in SOURCES.items():
        floor, included = path.parts[0], set(re.findall(r'#include "xla_ffi/(\w+)/', text))
        assert included - {floor} <= MAY_INCLUDE[floor], path


def test_what_only_one_place_may_know():
    assert files_with("#include <cudnn_frontend") == {"cudnn/graph.cc"}
    assert all(path.startswith("handlers/") for path in files_with('#include "xla/'))
    python = {path.name: path.read_text() for path in ROOT.glob("jax_fattn/**/*.py")}
    assert [name for name, text in python.items() if "import mlir" in text] == ["custom_call.py"]
    assert not any("jax._src" in text for text in python.values())

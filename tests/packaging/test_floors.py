"""What each floor of the code may know. For Python's imports, import-linter holds the rule."""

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


def test_an_option_on_logits_takes_twelve_files_and_no_kernel_family():
    """cuDNN's engine and its stored format need not learn a new one."""
    sources = [*ROOT.glob("jax_fattn/**/*.py"), *ROOT.glob("xla_ffi/**/*.[ch]*")]
    naming = [x for x in sources if re.search(r"soft.?cap|\bcap\b|capped", x.read_text(), re.I)]
    ours = [x.relative_to(ROOT) for x in naming if not {"cudnn", "v1"} & set(x.parts)]
    assert len(ours) <= 12 and not any({"sm80", "sm90"} & set(x.parts) for x in ours), ours

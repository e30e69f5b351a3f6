"""embed_sources.py OUTPUT FILE...: writes the C++ that holds the kernels' sources."""

import pathlib
import sys


def entry(path: str) -> str:
    included_as = path[path.rindex("xla_ffi/kernels/") :]
    return f'{{"{included_as}", R"source({pathlib.Path(path).read_text()})source"}},\n'


output, *paths = sys.argv[1:]
pathlib.Path(output).write_text(
    '#include "xla_ffi/runtime/compiler.h"\n'
    "const std::vector<jax_fattn::SourceFile>& jax_fattn::KernelSources() {\n"
    "static const auto* const files = new std::vector<SourceFile>{\n"
    f"{''.join(map(entry, sorted(paths)))}}};\nreturn *files;\n}}\n"
)

"""embed_sources.py OUTPUT FILE...: writes C++ with the kernels' sources, and a digest of all."""

import hashlib
import pathlib
import sys

output, *paths = sys.argv[1:]
texts = {x[x.rindex("xla_ffi/") :]: pathlib.Path(x).read_text() for x in paths}
sources = sorted(texts.items())
kernels = "".join(
    f'{{"{name}", R"source({text})source"}},\n'
    for name, text in sources
    if name.startswith("xla_ffi/kernels/")
)
digest = hashlib.sha256("".join(name + text for name, text in sources).encode()).hexdigest()[:32]
pathlib.Path(output).write_text(
    '#include "xla_ffi/runtime/compiler.h"\n'
    "const std::vector<jax_fattn::SourceFile>& jax_fattn::KernelSources() {\n"
    "static const auto* const files = new std::vector<SourceFile>{\n"
    f"{kernels}}};\nreturn *files;\n}}\n"
    f'const char* jax_fattn::BuildDigest() {{ return "{digest}"; }}\n'
)

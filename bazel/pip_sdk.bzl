"""XLA's, CUDA's and cuDNN's headers, from the pip packages that pyproject.toml pins."""

_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

INCLUDES = ["include", "jaxlib/include", "nvidia/cu13/include", "nvidia/cudnn_jit/include"]

cc_library(
    name = "headers",
    hdrs = glob([folder + "/**" for folder in INCLUDES]),
    includes = INCLUDES,
)
"""

def _pip_sdk(context):
    build_system = context.read(context.attr._pyproject).split("build-backend")[0]
    quoted = build_system.split('"')[1::2]
    packages = [name for name in quoted if name.startswith(("jaxlib", "nvidia-"))]
    pip = ["python3", "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", "."]
    result = context.execute(pip + packages, timeout = 1800)
    if result.return_code:
        fail("pip could not install the build requirements: " + result.stderr)
    context.file("BUILD.bazel", _BUILD)

pip_sdk = repository_rule(
    implementation = _pip_sdk,
    attrs = {"_pyproject": attr.label(default = "//:pyproject.toml")},
)

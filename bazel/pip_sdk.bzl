"""XLA's, CUDA's and cuDNN's headers and nanobind, from the pip packages that pyproject.toml pins."""

_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

INCLUDES = ["include", "jaxlib/include", "nvidia/cu13/include", "nvidia/cudnn_jit/include"]

cc_library(
    name = "headers",
    hdrs = glob([folder + "/**" for folder in INCLUDES]),
    includes = INCLUDES,
)

cc_library(
    name = "nanobind",
    srcs = ["nanobind/src/nb_combined.cpp"],
    hdrs = glob(["nanobind/ext/**", "nanobind/include/**", "python/**"]),
    copts = ["-std=c++17", "-fno-strict-aliasing", "-fvisibility=hidden"],
    includes = ["nanobind/ext/robin_map/include", "nanobind/include", "python"],
    textual_hdrs = glob(["nanobind/src/*"]),
)
"""

def _pip_sdk(context):
    build_system = context.read(context.attr._pyproject).split("build-backend")[0]
    quoted = build_system.split('"')[1::2]
    packages = [name for name in quoted if name.startswith(("jaxlib", "nanobind", "nvidia-"))]
    pip = ["python3", "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", "."]
    result = context.execute(pip + packages, timeout = 1800)
    if result.return_code:
        fail("pip could not install the build requirements: " + result.stderr)
    headers = context.execute(["python3", "-c", "import sysconfig; print(sysconfig.get_path('include'))"])
    context.symlink(headers.stdout.strip(), "python")
    context.file("BUILD.bazel", _BUILD)

pip_sdk = repository_rule(
    implementation = _pip_sdk,
    attrs = {"_pyproject": attr.label(default = "//:pyproject.toml")},
)

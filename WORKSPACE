# For builds that cannot reach Bazel's registry: see scripts/bazel-offline.
workspace(name = "jax_fattn")

load("//bazel:pip_sdk.bzl", "pip_sdk")

pip_sdk(name = "sdk")

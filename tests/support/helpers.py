"""Small things that many tests need."""

import contextlib
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

ROOT = pathlib.Path(__file__).parents[2]


def normal(*shapes, dtype=jnp.bfloat16, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def abstract(rows=2, tokens=256, heads=4, size=64, dtype=jnp.bfloat16, sharding=None):
    x = jax.ShapeDtypeStruct((rows, tokens, heads, size), dtype, sharding=sharding)
    return {"query": x, "key": x, "value": x}


def with_gradients(function):
    """Gives the output and the gradient of each argument, under a fixed random cotangent."""

    def train(*arrays):
        out, pullback = jax.vjp(function, *arrays)
        return out, *pullback(normal(out.shape, dtype=out.dtype, seed=99)[0])

    return train


def assert_close(actual, expected):
    """For two computations that round differently: a few steps of the narrowest dtype, in norm."""
    # Reading waits for one replica only, and the others' calls would count as the next test's.
    actual, expected = jax.block_until_ready((jax.tree.leaves(actual), jax.tree.leaves(expected)))
    step = max(float(jnp.finfo(x.dtype).eps) for x in actual)
    for x, y in zip(actual, expected, strict=True):
        x, y = np.asarray(x).astype(np.float64), np.asarray(y).astype(np.float64)
        assert x.shape == y.shape
        assert np.linalg.norm(x - y) <= max(2 * step, 1e-5) * np.linalg.norm(y)


def count_ops(compiled, *names):
    """How often each HLO operation appears, counting an asynchronous pair once."""
    text = compiled.as_text()
    return {name: len(re.findall(rf" {name}(?:-start)?\(", text)) for name in names}


@contextlib.contextmanager
def unless_jax_gathers(kind):
    """Before 0.11, JAX itself gathers inside a partial shard_map on an explicit mesh."""
    is_known = kind == "explicit partial" and jax.__version_info__ < (0, 11)
    with pytest.raises(AssertionError) if is_known else contextlib.nullcontext():
        yield
    if is_known:
        pytest.xfail("the values are right, but this JAX gathers")


def mesh_of(axis_type=AxisType.Auto, **sizes):
    sizes = sizes or {"x": 8}
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    types = (axis_type,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def python_command(*arguments, **environment):
    """Keywords for `subprocess` that give another process this one's packages."""
    paths = [entry for entry in sys.path if entry]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment}
    return {"args": [sys.executable, "-P", *map(str, arguments)], "env": env, "text": True}


def run_python(*arguments, **environment):
    done = subprocess.run(**python_command(*arguments, **environment), capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout

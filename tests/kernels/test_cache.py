"""The caches of compiled kernels."""

import json

import pytest

from jax_fattn import _native
from tests.support.helpers import run_python
from tests.support.routes import own_engine


def compile_in_a_process(cache, **environment):
    arguments = "-m", "tests.programs.compile_kernels", _native.__file__
    return json.loads(run_python(*arguments, JAX_FATTN_CACHE_DIR=str(cache), **environment))


def test_the_disk_cache_serves_other_processes_and_survives_damage(tmp_path):
    first = compile_in_a_process(tmp_path)
    assert first["counts"] == [2, 0] and len(set(first["digests"])) == 2
    assert compile_in_a_process(tmp_path) == first | {"counts": [0, 2]}

    damaged, _ = tmp_path.iterdir()
    damaged.write_bytes(damaged.read_bytes()[:-100] + bytes(100) + b"?")
    assert compile_in_a_process(tmp_path) == first | {"counts": [1, 1]}
    assert compile_in_a_process(damaged / "no folder") == first | {"counts": [2, 0]}


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cudnn", "own"])
@pytest.mark.slow
def test_a_process_compiles_once_and_never_while_recording(engine, tmp_path):
    """XLA records this program into a CUDA graph, with a branch that only a later call takes.

    The second process loads the program from JAX's compilation cache.
    """
    engine = own_engine() if engine == "own" else engine
    program = f"""
import jax, jax.numpy as jnp, jax_fattn
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
def step(x, flag):
    attend = lambda x: jax_fattn.attention(x, x, x, implementation="{engine}").sum()
    return jax.lax.cond(flag, lambda: jax.grad(attend)(jnp.sin(x)) + x, lambda: x)
step, x = jax.jit(step), jnp.ones((1, 128, 2, 64), jnp.bfloat16)
counts = []
for flag in (False, False, False, True, True):
    out = step(x, flag).block_until_ready()
    counts.append(jax_fattn._native.count_kernels())
assert jnp.allclose(out, 2, atol=0.05)
print(*set(counts), "/jax/compilation_cache/cache_misses" in events)
"""
    flags = "--xla_gpu_graph_min_graph_size=1 --xla_gpu_enable_command_buffer=+CONDITIONAL"
    environment = {
        "JAX_FATTN_CACHE_DIR": str(tmp_path / "kernels"),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "programs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_FLAGS": flags,
    }
    variants = {"hopper": 4, "portable": 3, "cudnn": 2}[engine]
    assert run_python("-c", program, **environment) == f"({variants}, 0) True\n"
    assert run_python("-c", program, **environment) == f"(0, {variants}) False\n"

import concurrent.futures
import dataclasses
import functools
import gc
import pathlib
import resource
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._engines.cudnn import call, limits
from tests.support import stand_in
from tests.support.helpers import assert_close, normal, with_gradients
from tests.support.problems import packing
from tests.support.routes import CUDNN, STAND_IN, cudnn_routes, gpu_routes, on

fused = functools.partial(jax_fattn.attention, implementation="cudnn")
plain = functools.partial(jax_fattn.attention, implementation="xla")


@cudnn_routes
def test_new_lengths_build_no_plan(route):
    arrays = normal(*[(2, 32, 2, 16)] * 3)

    @jax.jit
    def train(lengths):
        options = {"query_seq_lengths": lengths[0], "key_value_seq_lengths": lengths[1]}
        return with_gradients(functools.partial(fused, **options))(*arrays)

    for lengths in np.random.default_rng(0).integers(0, 33, (1000, 2, 2)):
        results = train(lengths)
    jax.block_until_ready(results)
    assert sorted(plan.split()[0] for plan in route.plans()) == ["backward", "forward"]


@on(CUDNN)
def test_new_segment_layouts_build_no_plan(route):
    arrays = normal(*[(2, 128, 2, 16)] * 3)
    train = jax.jit(
        lambda ids: with_gradients(functools.partial(fused, segment_ids=ids))(*arrays),
        compiler_options={"xla_gpu_enable_command_buffer": ""},  # A recording takes every branch.
    )
    jax.block_until_ready(train(packing([128], [100], tokens=128)))
    route.assert_ran("forward", "backward")
    built, plans = jax_fattn.plan_cache_info().misses, set(route.plans())
    for count in range(1, 60):
        rows = np.random.default_rng(count).integers(1, 128 // count + 1, (2, count))
        jax.block_until_ready(train(packing(*rows, tokens=128)))
    jax.block_until_ready(train(np.tile(np.arange(128, dtype=np.int32) % 2, (2, 1))))
    assert len(set(route.plans())) == 3 * len(plans), "some branch never ran"
    assert jax_fattn.plan_cache_info().misses == built


@on(CUDNN)
def test_counts(route):
    def free_all():
        jax.clear_caches()
        gc.collect()
        jax_fattn.clear_plan_cache()

    free_all()
    others = jax_fattn.plan_cache_info().currsize
    arrays = normal(*[(1, 64, 2, 32)] * 3)
    for _ in range(3):
        fused(*arrays).block_until_ready()
    assert jax_fattn.plan_cache_info() == (3, 1, 512, others + 1)
    jax_fattn.clear_plan_cache()
    assert jax_fattn.plan_cache_info() == (0, 0, 512, others + 1), "its program holds it"
    free_all()
    assert jax_fattn.plan_cache_info() == (0, 0, 512, others)


def stack_of_layers(attend):
    def layers(x):
        for _ in range(8):
            x = x + attend(x, x, x, is_causal=True) / 8
        return x

    return jax.jit(with_gradients(layers))


@pytest.mark.parametrize("estimate_is_too_small", [False, True])
@gpu_routes
def test_recorded_calls_outlive_the_cache(route, estimate_is_too_small, monkeypatch):
    if estimate_is_too_small:
        monkeypatch.setattr(call.HandlerCall, "_workspace_estimate", lambda *_, **__: 16)
    jax.clear_caches()
    (x,) = jax.device_put(normal((1, 128, 2, 64)))
    step, expected = stack_of_layers(route.attention), stack_of_layers(plain)(x)
    assert_close(step(x), expected)
    route.assert_ran("forward", "backward")
    jax_fattn.clear_plan_cache()
    for _ in range(50):
        assert_close(step(x), expected)
    assert route.launches() < 50 * 16 / 2, "XLA did not replay a CUDA graph"


@gpu_routes
@pytest.mark.slow
def test_threads_while_the_cache_is_cleared_and_evicts(route):
    def problem(tokens):
        arrays = jax.device_put(normal(*[(1, tokens, 2, 32)] * 3, seed=tokens))
        return arrays, jax.jit(with_gradients(plain))(*arrays)

    problems = [problem(tokens) for tokens in (128, 256, 384, 512)]
    train, done = jax.jit(with_gradients(route.attention)), threading.Event()

    def work(thread):
        rounds = 0
        while not done.is_set() or rounds < 5:
            for arrays, expected in (problems[0], problems[thread % 4]):
                assert_close(train(*arrays), expected)
            rounds += 1

    arrays = jax.device_put(normal(*[(1, 128, 1, 32)] * 3))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        workers = [pool.submit(work, thread) for thread in range(8)]
        try:
            # Each scale is a problem of its own, though they all share a kernel.
            scales = 1 / np.arange(1, jax_fattn.plan_cache_info().maxsize + 30)
            many = jax.jit(lambda *x: [fused(*x, scale=s) for s in scales])
            jax.block_until_ready(many(*arrays))
            assert jax_fattn.plan_cache_info().currsize >= len(scales)
            many.clear_cache()
            del many
            gc.collect()
            fused(*arrays, scale=3.0).block_until_ready()
            info = jax_fattn.plan_cache_info()
            assert info.misses > info.currsize == info.maxsize
            for _ in range(3):
                jax_fattn.clear_plan_cache()
                done.wait(0.3)
        finally:
            done.set()
        for worker in workers:
            worker.result()


@gpu_routes
@pytest.mark.slow
def test_memory_is_flat_over_20000_calls(route):
    arrays = jax.device_put(normal(*[(2, 128, 2, 64)] * 3))
    train = jax.jit(
        with_gradients(functools.partial(route.attention, key_value_seq_lengths=[100, 7]))
    )

    def memory_after(calls):
        for _ in range(calls):
            jax.block_until_ready(train(*arrays))
        gc.collect()
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
        return pages * resource.getpagesize(), jax.devices()[0].memory_stats()["bytes_in_use"]

    (host, device), (later_host, later_device) = memory_after(2000), memory_after(20000)
    assert later_host - host < 4 << 20
    assert later_device <= device
    assert jax_fattn.plan_cache_info().misses <= (0 if route.is_own else 2)
    route.assert_ran("forward", "backward")


@on(CUDNN)
def test_a_refused_plan_is_explained_and_leaves_the_next_call_working(route, monkeypatch):
    (wide,) = normal((1, 128, 2, 512))
    with monkeypatch.context() as unguarded:
        unguarded.setattr(limits, "RULES", ())
        pattern = r"cannot run \[backward bfloat16 .*head_size=512/512\]: .+ On .*sm\d+.*cuDNN 9"
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"(?s){pattern}"):
            jax.block_until_ready(with_gradients(fused)(wide, wide, wide))
    jax.clear_caches()
    arrays = normal(*[(1, 128, 2, 64)] * 3)
    assert_close(with_gradients(fused)(*arrays), with_gradients(plain)(*arrays))


@pytest.mark.gpu
def test_a_hopeless_workspace_is_refused_before_anything_runs():
    x = jax.ShapeDtypeStruct((1, 2**20, 1, 64), jnp.bfloat16)
    loss = jax.grad(lambda x: fused(x, x, x, reproducible=True).sum())
    with pytest.raises(jax_fattn.UnsupportedError, match=r"(?i)reproducible=True .* 2048.0 GiB"):
        jax.jit(loss).lower(x)


@on(STAND_IN)
def test_an_error_for_want_of_memory_names_the_problem_that_ran(route):
    x, ids = jnp.ones((2, 2048, 1, 8), jnp.bfloat16), jnp.zeros((2, 2048), int)
    export = jax.export.export(jax.jit(fused), disabled_checks=jax_fattn.export_checks())
    program = export(x, x, x, segment_ids=ids)  # It takes its workspace from the allocator.
    stand_in.run_on(dataclasses.replace(stand_in.H100, memory_bytes=0))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"batch=32 .*no room for a workspace"):
        jax.block_until_ready(program.call(x, x, x, segment_ids=ids))

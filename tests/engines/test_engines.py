"""The choice among the engines, and what each refuses."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._engines import choose
from jax_fattn._engines.plan import OWN_ENGINES, Refusal, Request
from jax_fattn._ffi.custom_call import Site
from jax_fattn._ffi.hardware import Hardware, named_gpu
from jax_fattn._problem import Operands, Options
from tests.support import stand_in
from tests.support.helpers import abstract, assert_close, normal, with_gradients
from tests.support.routes import tuned


def packed(rows):
    """Such rows have 64 spans each, and one launch takes 65,536."""
    ids = jax.ShapeDtypeStruct((rows, 128), jnp.int32)
    return abstract(rows, 128, size=128) | {"segment_ids": ids}


FEW = abstract(rows=32, tokens=512) | {"query": abstract(rows=32, tokens=63)["query"]}


@pytest.mark.parametrize(
    ("changes", "engine"),
    [
        ({}, "hopper"),
        ({"segment_ids": jax.ShapeDtypeStruct((2, 16384), jnp.int32)}, "hopper"),
        ({"implementation": "cudnn"}, "cudnn"),
        ({"logits_soft_cap": 30.0, "reproducible": True}, "hopper"),
        (abstract(rows=64, tokens=40, size=200), "hopper"),
        (FEW, "hopper"),
        ({"key_value_seq_lengths": [9, 9000]}, "hopper"),
        (packed(rows=4096), "hopper"),
        ({"device": "B200"}, "cudnn"),
    ],
)
def test_the_backward_engine(changes, engine):
    forward = changes.get("implementation", "cudnn" if "device" in changes else "hopper")
    found = jax_fattn.explain(**{"device": "H100"} | abstract(tokens=16384) | changes)
    assert (found.forward_engine, found.backward_engine, found.reasons) == (forward, engine, ())


@pytest.mark.parametrize(
    ("rows", "queries", "keys", "group", "target"),
    [
        (1, 2048, 8192, 1, "hopper_forward"),
        (1, 512, 8192, 1, "hopper_decode"),
        (1, 64, 8192, 1, "hopper_decode"),  # It splits the keys.
        (32, 64, 8192, 1, "hopper_forward"),
        (16, 1, 8192, 1, "hopper_decode"),
        (16, 1, 256, 1, "hopper_forward"),
        (16, 1, 2047, 1, "hopper_forward"),  # No length between the two is left to cuDNN.
        (16, 1, 2048, 1, "hopper_decode"),
        (16, 4, 256, 4, "hopper_decode"),  # It packs the group.
        (16, 32, 8192, 4, "hopper_forward"),
        (1, 16, 16, 4, "short_forward"),
    ],
)
def test_few_queries_go_to_the_kernel_that_was_measured_faster(rows, queries, keys, group, target):
    arrays = abstract(rows, keys, heads=8) | {"query": abstract(rows, queries, 8 * group)["query"]}
    with stand_in.active():
        assert target in jax.jit(jax_fattn.attention).lower(**arrays).as_text()


def lowered_gradient(x, **options):
    loss = jax.grad(lambda x, options: jax_fattn.attention(x, x, x, **static, **options).sum())
    static = {n: options.pop(n) for n in list(options) if not hasattr(options[n], "shape")}
    return jax.jit(loss).lower(x, options)


@pytest.mark.parametrize("rows", [256, 2048])
def test_our_own_kernels_take_ids_with_no_branch(rows):
    call = packed(rows)
    with stand_in.active():
        text = lowered_gradient(call["query"], segment_ids=call["segment_ids"]).as_text()
    assert "stablehlo.case" not in text and "hopper_forward" in text and "hopper_backward" in text


def test_more_sequences_than_the_queue_holds_go_to_the_portable_backward():
    ids = {"segment_ids": np.zeros((1, 2**17), np.int32), "max_segments": 2**17}
    with stand_in.active():
        text = lowered_gradient(abstract(1, 2**17)["query"], **ids).as_text()
    assert "hopper_forward" in text and "portable" in text and "hopper_backward" not in text


REFUSED = {
    "wide heads": (abstract(size=520), "up to 576 and 512, and these are 520"),
    "float32": (abstract(size=264, dtype=jnp.float32), "up to 256, and these are 264"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_hopper_engine_refuses_by_name(name):
    changes, message = REFUSED[name]
    call = abstract() | changes
    x, _, _ = (call.pop(name) for name in ("query", "key", "value"))
    with stand_in.active(), pytest.raises(jax_fattn.UnsupportedError, match=f'"hopper".*{message}'):
        lowered_gradient(x, implementation="hopper", **call)


@pytest.mark.parametrize("device", ["A100", "A10G", "L40S", "rtx 4090", "GH200", "GB200", "sm121"])
def test_the_portable_engine_is_named_on_every_gpu(device):
    for call in (abstract(dtype=jnp.float32), abstract() | {"implementation": "portable"}):
        found = jax_fattn.explain(**call, logits_soft_cap=30.0, device=device)
        assert (found.forward_engine, found.backward_engine) == ("portable", "portable")


@pytest.mark.parametrize(("device", "is_split"), [("L4", False), ("RTX 5090", True)])
def test_whether_few_queries_fill_the_gpu_depends_on_its_multiprocessors(device, is_split):
    call = abstract(rows=32, tokens=8192, dtype=jnp.float32)
    call["query"] = abstract(rows=32, tokens=20, dtype=jnp.float32)["query"]
    with stand_in.active(named_gpu(device)):
        text = jax.jit(jax_fattn.attention).lower(**call).as_text()
    assert "portable" in text and ("IS_SPLIT" in text) == is_split


@pytest.mark.parametrize(
    ("size", "stored", "message"),
    [
        (21, jnp.bfloat16, "multiples of 2, and these are 21.*Pad the heads"),
        (70, jnp.float8_e4m3fn, "multiples of 4"),
        (320, jnp.bfloat16, "up to 256, or of 384 or 512"),
    ],
)
def test_the_hopper_engine_refuses_pools_by_their_heads(size, stored, message):
    (x,) = normal((1, 16, 2, size))
    pool = x.astype(stored)
    with stand_in.active(), pytest.raises(jax_fattn.UnsupportedError, match=message):
        jax_fattn.paged_attention(x, pool, pool, [[0]], [16], implementation="hopper")


def test_the_hopper_engine_refuses_other_devices_and_exports():
    attend = jax.jit(lambda x: jax_fattn.attention(x, x, x, implementation="hopper"))
    x = abstract()["query"]
    with pytest.raises(jax_fattn.UnsupportedError, match="needs a CUDA device"):
        attend.lower(x)
    with pytest.raises(jax_fattn.UnsupportedError, match="Exported programs"):
        jax.export.export(attend, platforms=["cuda"], disabled_checks=jax_fattn.export_checks())(x)
    with (
        stand_in.active(Hardware("B200", 100, (9, 27, 0))),
        pytest.raises(jax_fattn.UnsupportedError, match=r'B200.*needs a Hopper.*"portable"'),
    ):
        attend.lower(x)


def test_a_program_for_a_hopper_raises_on_another_gpu():
    (x,) = normal((1, 136, 1, 64))
    with stand_in.active():
        compiled = lowered_gradient(x, implementation="hopper").compile()
        stand_in.run_on(Hardware("B200", 100, (9, 27, 0)))
        with pytest.raises(jax.errors.JaxRuntimeError, match="compiled for another kind of GPU"):
            jax.block_until_ready(compiled(x, {}))


@pytest.mark.parametrize("implementation", [None, "hopper", "portable", "cudnn", "xla"])
def test_an_option_that_no_engine_lists_is_refused(implementation):
    @dataclasses.dataclass(frozen=True)
    class Extended(Options):
        novelty: bool = False

    options = Extended(1.0, implementation=implementation, novelty=True)
    request = Request(Operands(**abstract()), options, stand_in.H100, Site(1, is_export=False))
    who = "cuDNN" if implementation == "cudnn" else "it"
    assert choose.choose(request) == Refusal((("novelty", f"{who} does not take novelty."),))


@pytest.mark.parametrize("queries", [1, 100])
def test_no_limit_of_cudnn_keeps_the_hopper_engine_from_running(queries):
    arrays = normal((1, queries, 2, 64), *[(1, 100, 2, 64)] * 2)
    attend = functools.partial(jax_fattn.attention, mask=jnp.arange(100) % 7 > 0)
    with stand_in.active(Hardware("H100", 90, (9, 14, 0))), tuned(without=("unfused",)):
        results = jax.block_until_ready(jax.jit(with_gradients(attend))(*arrays))
        assert (len(stand_in.own_calls()), stand_in.plans()) == (2, [])
    plain = functools.partial(attend, implementation="xla")
    assert_close(results, jax.jit(with_gradients(plain))(*arrays))


@pytest.mark.parametrize(
    "call",
    [
        abstract(tokens=200),  # Partial tiles.
        abstract(rows=1, tokens=1),  # One query.
        abstract(rows=1, tokens=2**19, heads=64)
        | {"segment_ids": jax.ShapeDtypeStruct((1, 2**19), jnp.int32)},  # Ragged offsets.
    ],
)
def test_no_rewrite_of_cudnn_reaches_the_hopper_engine(call):
    theirs, ours = (
        jax_fattn.explain(**call, implementation=name, device="H100")
        for name in ("cudnn", "hopper")
    )
    assert theirs.rewrites and ours.backward_engine in OWN_ENGINES and not ours.rewrites

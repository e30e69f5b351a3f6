"""An exported program is right or raises, on whichever GPU and cuDNN loads it."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jax_fattn
from jax_fattn._engines.cudnn import limits
from jax_fattn._ffi.hardware import Hardware
from tests.programs import exported
from tests.support import stand_in
from tests.support.helpers import ROOT, assert_close, normal, with_gradients
from tests.support.routes import CUDNN, on

# The workarounds that exports of format v1 have had from the start, whatever their shapes.
ALWAYS_APPLIED = {
    "soft cap and dbias",
    "ragged 256/128",
    "wide value",
    "partial tiles",
    "short table",
}


def call(queries=8, heads=(1, 1), sizes=(64, 64), dtype=jnp.bfloat16, train=False, **options):
    shapes = (queries, heads[0], sizes[0]), (16, heads[1], sizes[0]), (16, heads[1], sizes[1])
    arrays = normal(*shapes, dtype=dtype)
    if "cu_seqlens_q" in options:
        function = functools.partial(jax_fattn.ragged_attention, **options)
    elif "page_table" in options:
        function = functools.partial(jax_fattn.paged_attention, **options)
        arrays = [x[None] for x in arrays]
    else:
        function = functools.partial(jax_fattn.attention, **options)
    return with_gradients(function) if train else function, arrays


FP8, RAGGED = {"dtype": jnp.float8_e4m3fn}, {"cu_seqlens_q": [0, 1]}
PAGED = {"page_table": [[0]], "key_value_seq_lengths": [9], "heads": (32, 1)}
DROPOUT = {"dropout_rate": 0.5, "dropout_rng": np.uint32([0, 1])}
# A rule, hardware that it covers, and a call that meets it.
FAULTS = [
    ("old cuDNN", 90, (9, 11, 0), {}),
    ("bad cuDNN", 90, (9, 14, 0), {}),
    ("sm120 cuDNN", 120, (9, 18, 0), {}),
    ("float32 bias", 100, (9, 28, 0), {"bias": np.ones((8, 16), np.float32)}),
    ("dropout cuDNN", 80, (9, 13, 1), DROPOUT),
    ("reproducible sm120", 120, (9, 29, 0), {"train": True, "reproducible": True}),
    ("segment ids", 100, (9, 29, 0), {"queries": 16, "train": True, "segment_ids": [0, 1] * 8}),
    ("ragged GPU", 89, (9, 29, 0), RAGGED),
    ("ragged cuDNN", 90, (9, 17, 0), RAGGED),
    (
        "Hopper head pairs",
        90,
        (9, 18, 1),
        {"train": True, "sizes": (160, 128), "implementation": "cudnn"},
    ),
    (
        "Blackwell head size 256 masks",
        100,
        (9, 29, 0),
        {"train": True, "sizes": (256, 256), "local_window_size": 2},
    ),
    ("one query planner crash", 90, (9, 26, 0), {"queries": 1}),
    (
        "one query backward planner crash",
        90,
        (9, 27, 0),
        {"queries": 1, "train": True, "implementation": "cudnn"},
    ),
    ("Blackwell one query planner crash", 100, (9, 13, 0), {"queries": 1, "train": True}),
    ("Blackwell decoding", 100, (9, 25, 0), {"queries": 1}),
    ("one ragged query", 90, (9, 19, 0), RAGGED | {"queries": 1}),
    ("one paged query", 100, (9, 29, 0), PAGED | {"queries": 1}),
]
# Only stored programs give cuDNN FP8. The last number counts the queries.
FP8_FAULTS = [("FP8 options", 90, (9, 19, 0), 1), ("FP8 split keys", 103, (9, 25, 0), 8)]


def export_of(function, *arrays):
    return export.export(jax.jit(function), disabled_checks=jax_fattn.export_checks())(*arrays)


def test_every_silent_fault_is_worked_around_or_guarded():
    guarded = set(re.findall(r'^ +\{"(.+)",', (ROOT / "xla_ffi/cudnn/faults.h").read_text(), re.M))
    guarded -= {row[0] for row in FP8_FAULTS}
    assert guarded | ALWAYS_APPLIED == {rule.name for rule in limits.RULES if rule.is_silent}
    assert guarded - {row[0] for row in FAULTS} == {"ragged offsets"}  # That takes 4 GiB.


@pytest.mark.parametrize(("name", "arch", "cudnn", "options"), FAULTS, ids=[x[0] for x in FAULTS])
def test_a_program_that_knew_no_fault_is_refused(name, arch, cudnn, options):
    gpu, (function, arrays) = Hardware("a GPU", arch, cudnn), call(**options)
    assert next(rule for rule in limits.RULES if rule.name == name).covers(gpu)
    with stand_in.active(gpu), mock.patch.object(limits, "RULES", ()):
        program = export_of(function, *arrays)
        with pytest.raises(jax.errors.JaxRuntimeError, match=f'known fault "{name}".*"xla"'):
            jax.block_until_ready(program.call(*arrays))


@pytest.mark.parametrize(("name", "arch", "cudnn", "queries"), FP8_FAULTS)
def test_the_stored_fp8_program_is_refused_where_it_would_be_wrong(name, arch, cudnn, queries):
    with (
        stand_in.active(Hardware("a GPU", arch, cudnn)),
        pytest.raises(jax.errors.JaxRuntimeError, match=f'known fault "{name}"'),
    ):
        jax.block_until_ready(exported.stored("v1-fp8").call(*call(queries, **FP8)[1]))


@on(CUDNN)
def test_the_stored_fp8_program_still_runs(route):
    function, arrays = call(**FP8, descale=(0.5, 2.0, 4.0))
    out, expected = exported.stored("v1-fp8").call(*arrays), function(*arrays, implementation="xla")
    apart = np.float32(out) - np.float32(expected)
    # The weights and the output are each rounded to three bits.
    assert np.linalg.norm(apart) < 2**-4 * np.linalg.norm(np.float32(expected))
    assert [plan.split()[1] for plan in route.plans()] == ["float8_e4m3fn"]


def test_the_released_program_is_refused_by_a_bad_cudnn_and_right_on_a_b200():
    program = exported.stored("v1-cpu")
    with (
        stand_in.active(Hardware("H100", 90, (9, 14, 0))),
        pytest.raises(jax.errors.JaxRuntimeError, match=r"bad cuDNN.*cuDNN 9\.14\.0"),
    ):
        jax.block_until_ready(program.call(*exported.ARGUMENTS))
    with stand_in.active(Hardware("B200", 100, (9, 25, 0))):  # Which decodes one query wrongly.
        results = jax.block_until_ready(program.call(*exported.ARGUMENTS))
        assert any("pages=" in plan and "queries=2 " in plan for plan in stand_in.plans())
    assert_close(results, jax.jit(exported.program, static_argnums=0)("xla", *exported.ARGUMENTS))


def test_a_new_fp8_export_is_right_where_split_keys_lose_their_scale():
    function, arrays = call(**FP8, descale=(0.5, 2.0, 4.0))
    with stand_in.active(Hardware("B200", 100, (9, 25, 0))):
        out = jax.block_until_ready(export_of(function, *arrays).call(*arrays))
        assert [plan.split()[1] for plan in stand_in.plans()] == ["bfloat16"]
    assert_close(out, function(*arrays, implementation="xla"))


def test_a_symbolic_length_of_one_is_refused_where_decoding_is_wrong():
    function, (query, key, value) = call(queries=1)
    any_query = jax.ShapeDtypeStruct(export.symbolic_shape("t, 1, 64"), query.dtype)
    with stand_in.active(Hardware("B200", 100, (9, 25, 0))):
        program = export_of(function, any_query, key, value)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Blackwell decoding"):
            jax.block_until_ready(program.call(query, key, value))
        stand_in.run_on(Hardware("B200", 100, (9, 25, 1)))
        out = jax.block_until_ready(program.call(query, key, value))
    assert_close(out, function(query, key, value, implementation="xla"))

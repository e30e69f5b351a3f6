"""Which engine takes a call on a GPU that is no Hopper."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from jax_fattn._engines import other_gpus
from jax_fattn._ffi import hardware
from tests.engines.test_manual_table import TABLE, documented_call
from tests.support import stand_in
from tests.support.helpers import ROOT, abstract
from tests.support.problems import Case, drawn
from tests.support.routes import CUDNN, STAND_IN, on
from tests.support.server_steps import ServerStep

ARCHITECTURES = [f"sm{x}" for x in (80, 86, 87, 89, 100, 103, 120, 121)]
_IDS = jax.ShapeDtypeStruct((2, 256), jnp.int32)
_FP8 = jax.ShapeDtypeStruct(abstract()["key"].shape, jnp.float8_e4m3fn)


def forward_engine(device, call):
    arrays = {name: x for name, x in call.items() if isinstance(x, jax.ShapeDtypeStruct)}
    (found,) = jax_fattn.explain_calls(
        lambda x: jax_fattn.attention(**call | x), arrays, device=device
    )
    return found.forward_engine


@pytest.mark.parametrize(
    ("changes", "on_an_a100", "on_a_b200"),
    [
        ({}, "cudnn portable", "cudnn cudnn"),
        ({"is_causal": True, "local_window_size": (9, 0)}, "cudnn portable", "cudnn cudnn"),
        ({"logits_soft_cap": 30.0}, "cudnn portable", "cudnn cudnn"),
        (abstract(size=256) | {"local_window_size": (9, 9)}, "cudnn portable", "cudnn portable"),
        ({"local_window_size": (9, -1)}, "portable portable", "portable portable"),
        ({"query": abstract(tokens=16)["query"]}, "portable portable", "portable portable"),
        (
            {"scale": jax.ShapeDtypeStruct((), jnp.float32)},
            "portable portable",
            "portable portable",
        ),
        ({"alibi_slopes": np.ones(4)}, "portable portable", "portable portable"),
        (
            {"dropout_rate": 0.1, "dropout_rng": np.uint32([0, 1])},
            "portable portable",
            "cudnn cudnn",
        ),
        ({"reproducible": True}, "portable portable", "cudnn cudnn"),
        (
            {"dropout_rate": 0.1, "dropout_rng": np.uint32([0, 1]), "return_max_logits": True},
            "portable portable",
            "cudnn cudnn",
        ),
        ({"segment_ids": _IDS}, "portable portable", "cudnn cudnn"),
        ({"key_value_seq_lengths": [9, 99]}, "portable portable", "cudnn cudnn"),
        ({"bias": np.ones((256, 256), jnp.bfloat16)}, "portable portable", "cudnn cudnn"),
    ],
)
def test_the_engines_of_inference_and_of_training(changes, on_an_a100, on_a_b200):
    call = abstract() | changes
    for device, engines in [("A100", on_an_a100), ("RTX 5090", on_an_a100), ("B200", on_a_b200)]:
        trained = jax_fattn.explain(**call, device=device)
        assert trained.forward_engine == trained.backward_engine
        assert f"{forward_engine(device, call)} {trained.forward_engine}" == engines


@pytest.mark.parametrize("device", ARCHITECTURES)
def test_nothing_with_a_head_size_up_to_256_falls_to_xla(device):
    rows = [row for row in TABLE if "key_indices" not in row[1]]  # Only Hopper has their backward.
    calls = [documented_call(row[1]) for row in rows] + [abstract() | {"key": _FP8, "value": _FP8}]
    found = [jax_fattn.explain(**x, device=device) for x in calls if x["query"].shape[-1] <= 256]
    for seed in range(6 * (start := ARCHITECTURES.index(device)), 6 * start + 6):
        case = drawn(seed, sizes=(40, 192, 256), dtypes=(jnp.float16, jnp.float32), option_share=2)
        found += jax_fattn.explain_calls(
            lambda *x, case=case: case.train(*x, None), *case.inputs(), device=device
        )
    assert not [x for x in found if x.reasons or "xla" in str(x)]


@pytest.mark.parametrize(
    ("kept", "engine"),
    [("a quarter", "portable"), ("three quarters", "cudnn"), ("causal", "cudnn")],
)
@on(STAND_IN, CUDNN)
def test_the_device_gives_a_sparse_mask_to_the_portable_engine(kept, engine, route):
    strip = np.arange(512) // 64
    quarter = (strip[:, None] - strip) % 4 == 0
    mask = {"a quarter": quarter, "three quarters": ~quarter, "causal": np.tri(512, dtype=bool)}[
        kept
    ]
    case = Case(
        "by density",
        (1,),
        (512, 512),
        mask=(512, 512),
        sinks=True,
        has_rounded_delta=engine == "cudnn",
    )
    arrays, data, cotangents = case.inputs()
    data["mask"] = mask
    # XLA's recording of a CUDA graph would launch every branch.
    train = jax.jit(
        case.train, static_argnums=3, compiler_options={"xla_gpu_enable_command_buffer": ""}
    )
    with stand_in.routed_for(dataclasses.replace(hardware.local_gpu(), arch=100)):
        case.compare(lambda x: train(x, data, cotangents, None), arrays, data, cotangents)
    assert route.ran() == set(itertools.product(("forward", "backward"), [engine]))


@pytest.mark.parametrize("unseen", [0.0, np.nan])
@on(STAND_IN, CUDNN)
def test_a_paged_prefill_on_a_b200_runs_again_if_unused_slots_spoil_it(unseen, route):
    step = ServerStep("prefill", ((200, 333), (130, 141)), "padded", heads=(2, 1), sinks=True)
    with stand_in.routed_for(dataclasses.replace(hardware.local_gpu(), arch=100)):
        assert step.mismatches(None, unseen) == []
    assert ("forward", "cudnn") in route.ran()
    # The stand-in for cuDNN reads no unused slot.
    if route.needs_gpu or unseen == 0:
        assert bool(route.kernels()["portable_decode"]) == np.isnan(unseen)


@pytest.mark.parametrize("unseen", [0.0, np.nan])
@on(STAND_IN, CUDNN)
def test_pages_that_only_cudnn_takes_may_hold_nan_in_unused_slots(unseen, route):
    step = ServerStep("wide values", ((1, 333), (3, 141)), "padded", (2, 1), (64, 320), sinks=True)
    (call,) = jax_fattn.explain_calls(step.attend, step.arguments(step.draw()), None, device="H100")
    assert call.forward_engine == "cudnn" and "xla engine makes it again" in str(call)
    with stand_in.routed_for(hardware.local_gpu()):
        assert step.mismatches(None, unseen) == []
    assert ("forward", "cudnn") in route.ran()


def test_the_manual_has_the_table_of_rules():
    manual = (ROOT / "docs/internals/cudnn.md").read_text()
    for rule in other_gpus.RULES:
        where = "All" if rule.is_everywhere else "sm80 to sm89, sm120, sm121"
        measured = "On a Hopper" if rule.is_measured else "**No**"
        assert f"| {where} | {rule.calls} | {rule.grounds} | {measured} |" in manual
    sparse = other_gpus.SPARSE_MASKS
    assert f"| sm100, sm103 | {sparse.calls} | {sparse.grounds} | **No** |" in manual


def test_a_gpu_can_imitate_only_one_that_is_no_larger():
    as_l4 = hardware.imitating(stand_in.H100, "L4")
    assert (as_l4.arch, as_l4.multiprocessors, as_l4.shared_bytes, as_l4.ptx) == (
        89,
        58,
        99 << 10,
        80,
    )
    assert hardware.imitating(stand_in.H100, "sm80").multiprocessors == 132
    with pytest.raises(ValueError, match=r"JAX_FATTN_IMITATE=A100 .*no more shared memory"):
        hardware.imitating(hardware.named_gpu("L4"), "A100")

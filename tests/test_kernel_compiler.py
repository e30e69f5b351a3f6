"""Our kernels as NVRTC compiles them, and their caches. Only the last tests need a GPU."""

import json
import re

import pytest

from jax_fattn import _native
from jax_fattn._engines.hopper.portable_tilings import Pass, Shape, dbias_on_hopper
from jax_fattn._engines.hopper.portable_tilings import tiling_for as portable_tiling
from jax_fattn._engines.hopper.serving_tilings import Cache, tiling_for
from jax_fattn._engines.hopper.terms import Kinds
from jax_fattn._engines.hopper.tilings import tilings
from tests import machine_code
from tests.helpers import run_python
from tests.programs.compile_kernels import load_nvrtc

FORWARDS = [
    # Each option, beside the tiling of each size that has the least room for it.
    _native.hopper_forward_variant(is_half, *sizes, *options, is_trained, Kinds(), tiling)
    for is_half, sizes, options in [
        (False, (64, 64), (True, True, False, True)),
        (True, (80, 80), (False, True, False, False)),
        (False, (112, 112), (True, False, False, False)),
        (False, (128, 128), (False, False, False, False)),
        (True, (192, 192), (False, False, False, True)),
        (False, (256, 256), (True, True, False, False)),
        (False, (64, 64), (True, False, True, True)),
        (True, (96, 96), (False, False, True, False)),
        (False, (128, 128), (False, False, True, False)),
        (False, (256, 256), (True, False, True, False)),
    ]
    for tiling in tilings(*sizes, has_mask=options[2])
    for is_trained in (False, True)
]
BACKWARDS = [
    # For each budget of registers, the sizes that fill it: plain, and with either set of options.
    _native.hopper_backward_variant(is_half, *sizes, has_mask, has_cap, has_mask, Kinds(), False)
    for sizes in [(64, 64), (96, 96), (112, 112), (128, 128), (192, 128), (256, 256)]
    for is_half, has_mask, has_cap in [
        (False, False, False),
        (True, True, False),
        (False, True, True),
    ]
]
BACKWARDS += [
    # With a mask, in no fixed order.
    _native.hopper_backward_variant(is_half, size, size, True, False, False, Kinds(), False)
    for is_half, size in [(True, 64), (False, 128)]
]
SERVING = [
    # Each tiling, with the sizes that leave it the least room.
    _native.hopper_serving_variants(
        dtype,
        stored or dtype,
        *sizes,
        has_cap,
        has_cap and sizes[0] <= 128,
        shares_pool,
        tiling_for(cache, has_one_unit=True),
        bool(stored),
        has_cap,
        has_cap and not stored,
    )
    for dtype, stored, sizes, has_cap, shares_pool in [
        ("bfloat16", None, (64, 64), True, False),
        ("bfloat16", None, (128, 128), False, False),
        ("float16", None, (192, 128), True, False),
        ("bfloat16", None, (256, 256), True, False),
        ("bfloat16", None, (576, 512), True, True),
        ("float16", None, (576, 512), False, False),
        ("bfloat16", "float8_e4m3fn", (64, 64), True, False),
        ("bfloat16", "float8_e4m3fn", (128, 128), False, False),
        ("float16", "float8_e5m2", (256, 256), True, False),
        ("bfloat16", "float8_e4m3fn", (576, 512), False, True),
    ]
    for cache in [Cache(*sizes, is_fp8=bool(stored), shares_pool=shares_pool)]
]
BIAS, DROPOUT = Kinds("bfloat16", True, True), Kinds(has_dropout=True)
ALL_TERMS = Kinds("float32", True, True, True, True, True)
WITH_TERMS = [
    variant
    for size, terms in [(32, BIAS), (64, DROPOUT), (64, ALL_TERMS), (128, BIAS), (128, DROPOUT)]
    for variant in (
        _native.hopper_forward_variant(
            False,
            size,
            size,
            False,
            False,
            False,
            False,
            True,
            terms,
            next(tilings(size, size, terms=terms)),
        ),
        _native.hopper_backward_variant(
            False, size, size, False, False, False, terms, terms == BIAS and size > 32
        ),
    )
]


def dbias_variant(tokens, *shape):
    shape = Shape(tokens, tokens, *shape)
    kernel = shape.kernel(Pass.DBIAS, dbias_on_hopper(shape))
    kernel.is_for_hopper = True
    return kernel.variant(90)


VARIANTS = [
    *WITH_TERMS,
    dbias_variant(384, "bfloat16", 32, 32, False, False, False, BIAS),
    dbias_variant(2048, "float16", 64, 64, False, False, False, Kinds("float16", True)),
    SERVING[0][0],
    *(main for _, main in SERVING),
    *FORWARDS,
    _native.hopper_prepare_variant(),
    _native.hopper_jobs_variant(),
    *BACKWARDS,
    *map(_native.variant_around_cudnn, (80, 100, 120)),
    *map(_native.copy_back_variant, (80, 90, 100, 120)),
]


def cubin_and_spills(variant):
    load_nvrtc()
    architecture = int(re.search(r" sm_(\d+)", str(variant))[1])
    if architecture > max(_native.nvrtc_architectures()):
        pytest.skip("this NVRTC is older than the GPU")
    cubin, log = _native.compile(variant)
    # C75xx are ptxas's notes that it serialized wgmma, or ignored setmaxnreg.
    assert not re.search(r"warning|C75\d\d", log), log
    return cubin, dict(re.findall(r"properties for (\w+)\n.*?(\d+) bytes spill stores", log))


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda x: str(x).split("kernels/")[1])
def test_every_variant_compiles_and_no_main_loop_spills_or_races(variant, tmp_path):
    cubin, spills = cubin_and_spills(variant)
    if any(kernel.endswith("_main") for kernel in spills):
        code = machine_code.disassemble(cubin, tmp_path)
        assert machine_code.fragments_in_flight_at_arrivals(code) == []
        assert machine_code.registers_touched_in_flight(code) == []
        assert machine_code.spills_among_the_products(code) == []
    else:
        assert set(spills.values()) == {"0"}, spills


@pytest.mark.parametrize("sizes", [(96, 96), (192, 128), (256, 256)], ids=str)
def test_all_terms_fit_shared_memory_beside_a_mask(sizes, tmp_path):
    """A variant that does not fit fails to compile."""
    *_, tiling = tilings(*sizes, has_mask=True, terms=ALL_TERMS)
    for variant in (
        _native.hopper_forward_variant(
            False, *sizes, True, True, True, False, True, ALL_TERMS, tiling
        ),
        _native.hopper_backward_variant(False, *sizes, True, False, True, ALL_TERMS, True),
        dbias_variant(2048, "bfloat16", *sizes, False, False, True, ALL_TERMS),
    ):
        load_nvrtc()
        code = machine_code.disassemble(_native.compile(variant)[0], tmp_path)
        assert machine_code.fragments_in_flight_at_arrivals(code) == []
        assert machine_code.registers_touched_in_flight(code) == []


def test_a_mask_beside_four_warpgroups_is_neither_offered_nor_compiled():
    assert max(x.warpgroups for x in tilings(64, 64, has_mask=True, terms=BIAS)) == 3
    four = next(tilings(64, 64, terms=BIAS))
    variant = _native.hopper_forward_variant(
        False, 64, 64, False, False, True, False, False, BIAS, four
    )
    load_nvrtc()
    with pytest.raises(RuntimeError, match="a fourth unit"):
        _native.compile(variant)


def test_a_load_that_is_not_waited_for_is_found():
    """As ptxas encodes them: the load signals scoreboard 0, for which only the addition waits."""
    load, add, arrival = (
        f"/*0000*/ {text} ; /* 0x0 */\n /* {high_word} */\n"
        for text, high_word in [
            ("LDSM.16.M88.4 R4, [R2]", "0x000e220000000200"),
            ("FADD R4, R4, R5", "0x001fc80000000000"),
            ("SYNCS.ARRIVE.TRANS64.A1T0 RZ, [UR7], RZ", "0x000fe20008100007"),
        ]
    )
    assert len(machine_code.fragments_in_flight_at_arrivals(load + arrival + add)) == 1
    assert machine_code.fragments_in_flight_at_arrivals(load + add + arrival) == []


@pytest.mark.parametrize(
    ("between", "is_found"),
    [
        (["MOV R101, RZ"], True),
        (["LDSM.16.M88.4 R98, [R2]"], True),
        (["FADD R200, R3, R3"], True),
        (["IADD3 R200, R100, R104, RZ"], False),
        (["WARPGROUP.DEPBAR.LE gsb0, 0x1", "MOV R101, RZ"], True),
        (["WARPGROUP.DEPBAR.LE gsb0, 0x0", "MOV R101, RZ"], False),
        (
            [
                "HGMMA.64x8x16.F32.BF16 R8, gdesc[UR4], R8, gsb0",
                "WARPGROUP.DEPBAR.LE gsb0, 0x1",
                "FADD R101, R3, R3",
            ],
            False,
        ),
    ],
    ids=str,
)
def test_a_register_of_a_running_product_is_found(between, is_found):
    """The product adds to R0 to R3, and reads R100 to R103."""
    texts = ["HGMMA.64x8x16.F32.BF16 R0, R100, gdesc[UR4], R0, gsb0", *between]
    code = "".join(f"/*0000*/ {text} ; /* 0x0 */\n /* 0x0 */\n" for text in texts)
    assert machine_code.registers_touched_in_flight(code) == between[-1:] * is_found


def test_real_machine_code_with_later_waits_has_such_a_register(tmp_path):
    code = machine_code.disassemble(cubin_and_spills(SERVING[0][1])[0], tmp_path)
    assert machine_code.registers_touched_in_flight(code.replace("gsb0, 0x0", "gsb0, 0x1"))


@pytest.mark.parametrize("which", Pass)
@pytest.mark.parametrize(
    ("architecture", "size", "kib"), [(80, 128, 163), (100, 32, 227), (120, 96, 99)]
)
def test_the_portable_kernels_compile_and_fit_on_other_gpus(which, architecture, size, kib):
    shape = Shape(1024, 1024, "float32", size, size, architecture == 80, False, True, ALL_TERMS)
    tiling = portable_tiling(which, shape, architecture, 1)
    assert shape.kernel(which, tiling).shared_bytes() <= kib << 10
    assert cubin_and_spills(shape.kernel(which, tiling).variant(architecture))[0]


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("is_half", [False, True])
def test_the_usual_backward_spills_in_none_of_its_warps(is_half, size):
    """The first kernel may: its few spills are where it fills the queue, and not in its pass."""
    variant = _native.hopper_backward_variant(
        is_half, size, size, False, False, False, Kinds(), False
    )
    _, spills = cubin_and_spills(variant)
    assert spills["hopper_backward_main"] == spills["hopper_backward_after"] == "0"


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
@pytest.mark.parametrize("engine", ["cudnn", "hopper"])
@pytest.mark.slow
def test_a_process_compiles_once_and_never_while_recording(engine, tmp_path):
    """XLA records this program into a CUDA graph, with a branch that only a later call takes.

    The second process loads the program from JAX's compilation cache.
    """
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
    variants = 4 if engine == "hopper" else 2
    assert run_python("-c", program, **environment) == f"({variants}, 0) True\n"
    assert run_python("-c", program, **environment) == f"(0, {variants}) False\n"

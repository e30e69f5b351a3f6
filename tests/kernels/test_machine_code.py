"""Our kernels as NVRTC compiles them."""

import re

import pytest

from jax_fattn import _native
from jax_fattn._engines.hopper.forward_tilings import tilings
from tests.kernels import machine_code, record
from tests.kernels.variants import VARIANTS, config_of, on_hopper
from tests.programs.compile_kernels import load_nvrtc

# The backward of a usual model spills in none of its warps.
USUAL = [f"backward {x} {size} plain" for x in ("bfloat16", "float16") for size in (64, 128)]


@pytest.mark.parametrize("label", VARIANTS)
def test_each_variant_is_as_recorded_and_no_main_loop_spills_or_races(label):
    load_nvrtc()
    if not {int(x) for x in re.findall(r"sm(\d+)", label)} <= set(_native.nvrtc_architectures()):
        pytest.skip("this NVRTC is older than the GPU")
    compiled = record.Compiled.of(VARIANTS[label])
    code, spills = compiled.code, compiled.spills
    # C75xx are ptxas's notes that it serialized wgmma, or ignored setmaxnreg.
    assert not re.search(r"warning|C75\d\d", compiled.log), compiled.log
    if "HGMMA" in code:
        assert machine_code.fragments_in_flight_at_arrivals(code) == []
        assert machine_code.registers_touched_in_flight(code) == []
        assert machine_code.held_fragments_overwritten(code) == []
        assert "crowded" in label or machine_code.spills_among_the_products(code) == []
    elif re.search("^portable .*16 .*(forward|decode)$", label):
        assert not re.findall(r"\b(?:LDL|STL)\b", code[code.index("HMMA") : code.rindex("HMMA")])
    elif label.startswith(("portable", "tangents")):
        assert "addends" in label or sum(spills.values()) <= 80, spills
    elif not re.search("float32|^short", label):  # Those may spill, as recorded.
        assert set(spills.values()) == {0}, spills
    if label in USUAL:
        assert spills["hopper_backward_main"] == spills["hopper_backward_after"] == 0
    if _native.nvrtc_version() == record.NVRTC:
        remedy = "Time the change on a GPU, and then run python -m tests.kernels.record."
        assert compiled.summary == record.recorded()[label], remedy


def test_a_mask_beside_four_warpgroups_is_neither_offered_nor_compiled():
    masked = config_of("bfloat16 64 bias mask")
    assert max(x.warpgroups for x in tilings(masked)) == 3
    four = next(tilings(masked.replace(has_mask=False)))
    with pytest.raises(RuntimeError, match="a fourth unit"):
        record.Compiled.of(on_hopper("forward", masked.replace(tiling=four)))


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


def test_real_machine_code_with_later_waits_has_such_a_register():
    code = record.Compiled.of(VARIANTS["decode bfloat16 64 cap_alibi trained"]).code
    assert machine_code.registers_touched_in_flight(code.replace("gsb0, 0x0", "gsb0, 0x1"))

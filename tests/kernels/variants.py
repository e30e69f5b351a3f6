"""A covering set of our kernels' variants, by a label that outlives a change to the code."""

from jax_fattn import _native
from jax_fattn._engines.hopper import portable_tilings, serving_tilings
from jax_fattn._engines.hopper.portable_tilings import Pass, Shape
from jax_fattn._engines.hopper.terms import Kinds
from jax_fattn._engines.hopper.tilings import tilings

SCORES = {
    "plain": (False, Kinds()),
    "cap": (True, Kinds()),
    "bias": (False, Kinds("bfloat16", True, True)),
    "key_bias": (False, Kinds("float32")),
    "dropout": (False, Kinds(has_dropout=True)),
    "addends": (False, Kinds("float32", True, True, True, True, True)),
    "all": (True, Kinds("float32", True, True, True, True, True)),
    "cap_alibi": (True, Kinds(has_slopes=True, has_scales=True)),
}


def forwards(dtype, size, value_size, score, flags):
    cap, kinds = SCORES[score]
    for tiling in tilings(size, value_size, "mask" in flags, kinds):
        yield (
            f"{tiling.warpgroups}x{tiling.keys}",
            _native.hopper_forward_variant(
                dtype == "float16",
                size,
                value_size,
                cap,
                *(x in flags for x in ("ids", "mask", "max", "trained")),
                kinds,
                tiling,
            ),
        )


def backward(dtype, size, value_size, score, flags):
    cap, kinds = SCORES[score]
    return _native.hopper_backward_variant(
        dtype == "float16",
        size,
        value_size,
        "mask" in flags,
        cap,
        "ordered" in flags,
        kinds,
        "dbias" in flags,
    )


def decode(dtype, size, value_size, score, flags):
    cap, kinds = SCORES[score]
    stored = next((x for x in flags if x.startswith("float8")), dtype)
    tiling = serving_tilings.tiling_for(
        serving_tilings.Cache(size, value_size, stored != dtype, "shared" in flags), True
    )
    return _native.hopper_serving_variants(
        dtype,
        stored,
        size,
        value_size,
        cap,
        kinds.has_slopes,
        "shared" in flags,
        tiling,
        "few" in flags,
        kinds.has_scales,
        "trained" in flags,
    )[1]


def dbias(dtype, size, value_size, score, flags):
    tokens = 384 if "short" in flags else 2048
    shape = Shape(
        tokens, tokens, dtype, size, value_size, False, False, "mask" in flags, SCORES[score][1]
    )
    kernel = shape.kernel(Pass.DBIAS, portable_tilings.dbias_on_hopper(shape))
    kernel.is_for_hopper = True
    return kernel.variant(90)


def portables(dtype, size, value_size, score, flags):
    cap, kinds = SCORES[score]
    arch = int(flags[0][2:])
    shape = Shape(
        1024, 1024, dtype, size, value_size, "exact" in flags, cap, "mask" in flags, kinds
    )
    for which in list(Pass)[: 3 + bool(kinds.bias_bytes)]:
        kernel = shape.kernel(which, portable_tilings.tiling_for(which, shape, arch, 1))
        kernel.keeps_remainders = which == Pass.FORWARD
        yield which.name.lower(), kernel.variant(arch)


def _parse(label):
    dtype, sizes, score, *flags = label.split()
    size, _, value_size = sizes.partition("/")
    return dtype, int(size), int(value_size or size), score, flags


# A label has the dtype, the head sizes, the score, and flags.
# Each option stands beside the tilings of the size that has the least room for it.
_FORWARDS = [
    "bfloat16 64 cap ids max",
    "float16 80 plain ids",
    "bfloat16 112 cap",
    "bfloat16 128 plain",
    "float16 192 plain max",
    "bfloat16 256 cap ids",
    "bfloat16 64 cap mask max",
    "float16 96 plain mask",
    "bfloat16 128 plain mask",
    "bfloat16 256 cap mask",
]
_SCORED = [
    "bfloat16 32 bias",
    "bfloat16 64 dropout",
    "bfloat16 64 addends",
    "bfloat16 128 bias",
    "bfloat16 128 dropout",
]
_BACKWARDS = [
    # These sizes fill each budget of registers.
    *(
        kind.format(sizes)
        for sizes in ("64", "96", "112", "128", "192/128", "256")
        for kind in (
            "bfloat16 {} plain",
            "float16 {} plain mask ordered",
            "bfloat16 {} cap mask ordered",
        )
    ),
    *("float16 64 plain", "float16 128 plain", "bfloat16 128 cap"),
    *("float16 64 plain mask", "bfloat16 128 plain mask", "bfloat16 128 bias dbias"),
    *_SCORED,
]
_DECODES = [
    "bfloat16 64 cap_alibi trained",
    "bfloat16 128 plain",
    "float16 192/128 cap trained",
    "bfloat16 256 cap trained",
    "bfloat16 576/512 cap trained shared",
    "float16 576/512 plain",
    "bfloat16 64 cap_alibi float8_e4m3fn few",
    "bfloat16 128 plain float8_e4m3fn few",
    "float16 256 cap float8_e5m2 few",
    "bfloat16 576/512 plain float8_e4m3fn few shared",
]
_PORTABLES = [
    "float32 64 plain sm90",
    "bfloat16 32 bias sm90",
    "bfloat16 64 key_bias sm90",
    "bfloat16 128 plain sm80",
    "float16 64 cap sm89 mask",
    "bfloat16 256 plain sm80",
    "float32 128 addends sm80 mask exact",
    "float32 32 addends sm100 mask",
    "float32 96 addends sm120 mask",
]
# These fill shared memory, and may spill.
_CROWDED = [f"bfloat16 {sizes} {{}} mask" for sizes in ("96", "192/128", "256")]


def _all():
    for label in _FORWARDS:
        tile, variant = next(forwards(*_parse(label)))
        yield f"forward {label} {tile}", variant
        for tile, variant in forwards(*_parse(f"{label} trained")):
            yield f"forward {label} trained {tile}", variant
    for label in _SCORED:
        yield f"forward {label} trained", next(forwards(*_parse(f"{label} trained")))[1]
    for label in _BACKWARDS:
        yield f"backward {label}", backward(*_parse(label))
    for label in _DECODES:
        yield f"decode {label}", decode(*_parse(label))
    for label in ("bfloat16 32 bias short", "float16 64 bias"):
        yield f"dbias {label}", dbias(*_parse(label))
    for label in _PORTABLES:
        for name, variant in portables(*_parse(label)):
            yield f"portable {label} {name}", variant
    for label in _CROWDED:
        *_, (_, narrowest) = forwards(*_parse(label.format("all") + " trained"))
        yield f"forward {label.format('all')} crowded", narrowest
        yield (
            f"backward {label.format('addends')} crowded",
            backward(*_parse(label.format("addends") + " ordered dbias")),
        )
        yield f"dbias {label.format('addends')} crowded", dbias(*_parse(label.format("addends")))
    yield "around forward", _native.hopper_prepare_variant()
    yield (
        "around decode",
        _native.hopper_serving_variants(
            "bfloat16",
            "bfloat16",
            64,
            64,
            False,
            False,
            False,
            (2, 64, 2, 2, 2, 0),
            False,
            False,
            False,
        )[0],
    )
    yield "schedule", _native.hopper_jobs_variant()
    for architecture in (80, 100, 120):
        yield f"around cudnn sm{architecture}", _native.variant_around_cudnn(architecture)
    for architecture in (80, 90, 100, 120):
        yield f"copy back sm{architecture}", _native.copy_back_variant(architecture)


VARIANTS = dict(_all())

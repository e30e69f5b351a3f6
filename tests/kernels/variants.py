"""A covering set of our kernels' variants, by a label that outlives a change to the code."""

import jax
import numpy as np

from jax_fattn._api.attention import prepare
from jax_fattn._check.functions import Functions
from jax_fattn._engines.hopper import dbias, decode, forward_tilings
from jax_fattn._engines.hopper.list_tilings import BlockTiling
from jax_fattn._engines.hopper.slices import sliced
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.mod_source import mask_source, score_source
from jax_fattn._engines.portable import decode as portable_decode
from jax_fattn._engines.portable import tangent_tilings
from jax_fattn._engines.portable import tilings as portable_tilings
from jax_fattn._ffi.hardware import named_gpu
from jax_fattn._problem.score import Score
from tests.support.mod_cases import MASKS, SCORES

_CAP = {"constants": tuple(Score(logits_soft_cap=1).constants(1))}
_ALIBI = {"has_slopes": True, "has_scales": True}
_BIAS = {"bias": "bfloat16", "bias_has_lines": True, "has_kept_keys": True}
_ADDENDS = _BIAS | _ALIBI | {"bias": "float32", "has_dropout": True}
_SCORES = {
    "plain": {},
    "cap": _CAP,
    "bias": _BIAS,
    "key_bias": {"bias": "float32"},
    "dropout": {"has_dropout": True},
    "addends": _ADDENDS,
    "all": _ADDENDS | _CAP,
    "cap_alibi": _ALIBI | _CAP,
}
_FLAGS = {
    "ids": "has_ids",
    "mask": "has_mask",
    "max": "finds_max",
    "trained": "keeps_remainders",
    "ordered": "is_ordered",
    "dbias": "stores_dbias",
    "shared": "shares_pool",
    "few": "has_few_vectors",
    "exact": "is_exact",
    "owned": "owns_rows",
    "one_step": "has_one_step",
    "bits": "asks_mask",
    "split": "is_split",
    "centred": "has_centres",
    "steps": "has_steps",
    "weights": "finds_key_weights",
    "leaves": "leaves_dquery",
    "int8": "has_int8_logits",
    "fp8": "has_fp8_values",
    "lse": "sums_exactly",
}


def config_of(label):
    dtype, sizes, score, *words = label.split()
    size, _, value_size = sizes.partition("/")
    flags = {_FLAGS[x]: True for x in words if x in _FLAGS}
    return Config(dtype, int(size), int(value_size or size), **_SCORES[score], **flags)


def on_hopper(family, config):
    """A variant is a file, an architecture and a config."""
    return f"xla_ffi/kernels/sm90/{family}/kernels.cu", "sm_90a", config.source()


def hopper_config_of(label):
    return sliced(config_of(label), "shared" in label)


def _forwards(label):
    config = hopper_config_of(label)
    for x in forward_tilings.tilings(config):
        yield f"{x.warpgroups}x{x.key_tile}", on_hopper("forward", config.replace(tiling=x))


def _decoding_config(label):
    config = config_of(label)
    return config.replace(
        head_size=config.head_size + -config.head_size % 8,
        value_size=config.value_size + -config.value_size % 8,
        stored=next((x for x in label.split() if "float8" in x), config.element),
        stored_head_size=config.head_size,
        stored_value_size=config.value_size,
        has_kept_keys=False,
    )


def _decode(label):
    config = _decoding_config(label)
    return on_hopper("decode", config.replace(tiling=decode.tiling_for(config, 1)))


def _dbias(label):
    config, tokens = config_of(label), 384 if "short" in label else 2048
    tiling = dbias.tiling_for(config, tokens, tokens)
    own = {"tiling": tiling, "asks_mask": config.has_mask, "has_scales": False}
    return on_hopper("dbias", config.replace(**own))


def _portable(label):
    gpu, name = named_gpu(label.split()[3]), label.split()[-1]
    if name == "decode":
        config = _decoding_config(label)
        tiling = portable_decode.tiling_for(config, 8 if config.has_few_vectors else 999, gpu)
    else:
        config = config_of(label).replace(pass_=name, keeps_remainders=name == "forward")
        config = config.replace(asks_mask=config.has_mask)
        tiling = portable_tilings.tiling_for(config, 1024, 1024, gpu.shared_bytes, 1)
    path = f"xla_ffi/kernels/sm80/{'decode/' * (name == 'decode')}kernels.cu"
    return path, f"sm_{gpu.arch}", config.replace(tiling=tiling).source()


def _tangents(label):
    engine, name = label.split()[3], label.split()[-1]
    config = config_of(label).replace(pass_=name, uses_wgmma=engine == "hopper")
    moves = (
        "query",
        "key",
        "value",
        *["dout"] * (name != "tangent"),
        *["bias"] * bool(config.bias),
    )
    config = config.replace(moves=moves, asks_mask=config.has_mask)
    gpu = named_gpu("H100" if config.uses_wgmma else engine)
    config = config.replace(tiling=tangent_tilings.tiling_for(config, 4096, 4096, gpu.shared_bytes))
    return (
        "xla_ffi/kernels/sm80/tangents/kernels.cu",
        f"sm_{gpu.arch}{'a' * config.uses_wgmma}",
        config.source(),
    )


def _lists(label, tiling):
    name = label.split()[-1]
    config = config_of(label).replace(pass_=name, tiling=tiling)
    form = "block" if tiling else "latent"
    return f"xla_ffi/kernels/sm90/lists/{form}_{name}.cu", "sm_90a", config.source()


def _shorts(label):
    config, (gpu, tile) = config_of(label), label.split()[3:5]
    for name, own in [
        (
            "forward",
            {
                "keeps_remainders": True,
                "backward_sums_delta": "dbias" in label,
                "stores_dbias": False,
                "has_steps": False,
            },
        ),
        ("backward", {}),
    ]:
        own = config.replace(pass_=f"short_{name}", has_kept_keys=False, **own)
        own = own.replace(tiling=portable_tilings.short_tiling(own, int(tile)))
        yield name, ("xla_ffi/kernels/sm80/short/kernels.cu", f"sm_{gpu[2:]}", own.source())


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
    "bfloat16 512 plain ids",
]
_SCORED = [
    "bfloat16 64 plain",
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
    *(f"bfloat16 {size} plain owned" for size in (64, 96, 128)),
    "float16 128 bias mask dbias owned",
    "bfloat16 128 plain one_step",
    "bfloat16 80 plain owned one_step",
    "bfloat16 512 plain",
    "bfloat16 512 plain leaves",
    "bfloat16 576/512 plain mask shared",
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
    "bfloat16 128 plain bits few max",
    "bfloat16 128 bias bits few",
    "float16 100 key_bias",
    "bfloat16 256 bias bits",
    "bfloat16 72 cap_alibi float8_e4m3fn bits",
    "float32 128 plain few",
    "float32 64 key_bias bits exact trained",
]
_SHORTS = [
    "bfloat16 64 plain sm90 32",
    "bfloat16 128 plain sm90 32 bits steps",
    "bfloat16 128 plain sm90 64",
    "bfloat16 32 bias sm90 64 dbias",
    "bfloat16 32 bias sm90 128 bits dbias",
    "float16 64 all sm80 64 bits dbias",
    "bfloat16 256 plain sm120 32",
    "float32 64 plain sm89 64",
]
# Every architecture compiles a forward, a backward and the decoding kernel.
_PORTABLES = {
    "bfloat16 128 plain sm80": "forward backward dquery",
    "bfloat16 128 plain sm80 float8_e4m3fn few": "decode",
    "bfloat16 128 plain sm86": "forward backward decode",
    "bfloat16 64 plain sm87 split": "forward backward decode",
    "float16 64 cap sm89 mask": "forward backward",
    "float16 64 cap sm89 float8_e5m2 few": "decode",
    "float32 64 plain sm90": "forward dquery dkeys decode",
    "bfloat16 32 bias sm90": "backward dbias",
    "bfloat16 256 plain sm100": "forward backward",
    "bfloat16 576/512 plain sm100 shared": "decode",
    "bfloat16 64 bias sm103": "forward backward",
    "bfloat16 64 bias sm103 bits few": "decode",
    "bfloat16 256 plain sm120": "forward backward decode",
    "float16 80 dropout sm121": "forward backward",
    "float16 80 cap_alibi sm121": "decode",
    "bfloat16 512 plain sm80": "forward dkeys",
    "bfloat16 328 plain sm89": "dquery",
    "float32 128 addends sm86 mask exact": "dkeys dbias",
}
_TANGENTS = {
    "bfloat16 64 plain hopper": "tangent tdquery",
    "bfloat16 128 plain hopper": "tangent tdquery tdkeys",
    "float16 32 bias hopper mask": "tdkeys",
    "bfloat16 256 plain hopper centred": "tangent",
    "bfloat16 192/128 cap hopper": "tdvalue",
    "bfloat16 128 plain sm80": "tangent tdkey",
    "bfloat16 64 all sm89 mask": "tangent",
    "float32 32 plain sm100 exact centred": "tangent",
    "float16 64 dropout sm120": "tdquery",
}
_LISTS = {
    "bfloat16 576/512 plain shared trained weights forward": None,
    "bfloat16 576/512 plain shared backward": None,
    "float16 512 plain shared ordered backward": None,
    "bfloat16 128 plain trained forward": BlockTiling(16, 64, 64, 2, 3, False),
    "float16 128 plain trained forward": BlockTiling(16, 64, 64, 2, 3, False, True),
    "bfloat16 128 plain backward": BlockTiling(16, 64, 64, 2, 1, True),
    "float16 256 cap ordered backward": BlockTiling(8, 4, 64, 2, 1, False),
}
# Each has its warpgroups. Those that are crowded spill a few words for each tile.
_EIGHT_BITS = {
    "bfloat16 128 plain int8": 2,
    "float16 128 plain int8 mask": 2,
    "bfloat16 256 plain int8": 2,
    "bfloat16 128 plain int8 fp8 crowded": 3,
    "float16 128 plain int8 fp8 mask": 2,
    "bfloat16 256 plain int8 fp8": 2,
    "float8_e4m3fn 128 plain fp8": 3,
    "float8_e5m2 64 plain fp8 lse mask": 2,
}
# These fill shared memory, and may spill.
_CROWDED = [f"bfloat16 {sizes} {{}} mask" for sizes in ("96", "192/128", "256")]


def _with_mods():
    """Each way to sum a term's gradient, in each family."""
    x, tables = (
        jax.ShapeDtypeStruct((2, 256, 2, 8), "bfloat16"),
        {"B": 2, "N": 2, "T": 256, "S": 256},
    )

    def mod_of(name, functions):
        given = functions.tables(np.random.default_rng(0), tables)
        return jax.eval_shape(
            lambda x, given: getattr(prepare(x, x, x, **functions.arguments(given)).operands, name),
            x,
            given,
        )

    for name, size in (("relative", 64), ("forgetting", 128), ("temperature", 128), ("grid", 128)):
        mod, plain = mod_of("score_mod", SCORES[name]), config_of(f"bfloat16 {size} plain")
        forward = plain.replace(score_mod=score_source(mod, None))
        backward = plain.replace(score_mod=score_source(mod, mod.float_terms))
        tiling = next(forward_tilings.tilings(forward))
        yield f"backward {name} {size}", on_hopper("backward", backward)
        if name != "grid":
            yield f"forward {name} {size}", on_hopper("forward", forward.replace(tiling=tiling))
    exact = backward.replace(pass_="dquery", has_exact_sums=True)
    exact = exact.replace(tiling=portable_tilings.tiling_for(exact, 1024, 1024, 99 << 10))
    yield "portable grid sm89 dquery", ("xla_ffi/kernels/sm80/kernels.cu", "sm_89", exact.source())
    mask = mask_source(mod_of("mask_mod", Functions(mask=MASKS["neighbours"])))
    for arch in (80, 90, 120):
        source = Config("float32", 0, 0, mask_mod=mask).source()
        yield (
            f"mask cells sm{arch}",
            ("xla_ffi/kernels/mask_cells/kernels.cu", f"sm_{arch}", source),
        )


def _all():
    for label in _FORWARDS:
        tile, variant = next(_forwards(label))
        yield f"forward {label} {tile}", variant
        yield from ((f"forward {label} trained {x}", y) for x, y in _forwards(f"{label} trained"))
    yield from ((f"forward {x} trained", next(_forwards(f"{x} trained"))[1]) for x in _SCORED)
    yield from ((f"backward {x}", on_hopper("backward", hopper_config_of(x))) for x in _BACKWARDS)
    yield from ((f"decode {x}", _decode(x)) for x in _DECODES)
    yield from ((f"dbias {x}", _dbias(x)) for x in ("bfloat16 32 bias short", "float16 64 bias"))
    for label in (f"{x} {name}" for x, names in _PORTABLES.items() for name in names.split()):
        yield f"portable {label}", _portable(label)
    for label in (f"{x} {name}" for x, names in _TANGENTS.items() for name in names.split()):
        yield f"tangents {label}", _tangents(label)
    yield from ((f"short {x} {name}", y) for x in _SHORTS for name, y in _shorts(x))
    yield from ((f"lists {x}", _lists(x, tiling)) for x, tiling in _LISTS.items())
    for label, warpgroups in _EIGHT_BITS.items():
        yield f"forward {label}", next(y for x, y in _forwards(label) if x[0] == str(warpgroups))
    for label in ("bfloat16 128 plain int8", "float16 256 plain int8", "float8_e4m3fn 64 plain"):
        yield f"around {label}", on_hopper("eight_bits", config_of(label))
    for label in _CROWDED:
        everything, addends = label.format("all"), label.format("addends")
        yield f"forward {everything} crowded", [*_forwards(f"{everything} trained")][-1][1]
        yield (
            f"backward {addends} crowded",
            on_hopper("backward", config_of(f"{addends} ordered dbias")),
        )
        yield f"dbias {addends} crowded", _dbias(addends)
    widest = "float16 576/512 plain mask ordered shared"  # It leaves dquery 72 registers.
    yield f"backward {widest} crowded", on_hopper("backward", hopper_config_of(widest))
    yield from _with_mods()
    small = {
        "around forward": "sm90/forward/prepare",
        "around decode": "decoding/around",
        "schedule": "sm90/schedule/kernels",
    }
    yield from ((x, (f"xla_ffi/kernels/{y}.cu", "sm_90a", "")) for x, y in small.items())
    yield "around decode sm80", ("xla_ffi/kernels/decoding/around.cu", "sm_80", "")
    for folder, architectures in (
        ("around_cudnn", (80, 100, 120)),
        ("copy_back", (80, 90, 100, 120)),
    ):
        for x in architectures:
            yield (
                f"{folder.replace('_', ' ')} sm{x}",
                (f"xla_ffi/kernels/{folder}/kernels.cu", f"sm_{x}", ""),
            )


VARIANTS = dict(_all())

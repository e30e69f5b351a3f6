"""The soak's programs: training steps, a server's steps, and calls in 8 bits."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jax_fattn._check.case import Case
from jax_fattn._check.drawn import Dice, Scope, drawn_case
from jax_fattn._check.key_lists import KeyLists
from jax_fattn._check.serving import ServingCase
from tests.support.eight_bits import MODES
from tests.support.hard_inputs import hardened
from tests.support.mod_cases import MASKS, SCORES, mixed
from tests.support.server_steps import ServerStep

_FP8 = jnp.float8_e4m3fn, jnp.float8_e5m2
_SCOPE = Scope(
    longest=(1500, 4000),
    batches=(*Scope.batches, (19,)),
    sizes=(*Scope.sizes, 320),
    dtypes=(*Scope.dtypes * 2, jnp.float32),
)
_LISTS = dataclasses.replace(_SCOPE, longest=(400, 1000), has_lists=True, option_share=0.5)
_LATENT = dataclasses.replace(_LISTS, sizes=(512, 576), groups=(4, 32, 72))
_EIGHT_BITS = dataclasses.replace(_SCOPE, sizes=(64, 128, 128, 256))


@dataclasses.dataclass(frozen=True)
class EightBitCase(Case):
    """It is forced on the 8-bit kernels, whatever its size."""

    mode: str = "int8"

    @property
    def score(self):
        return {"quantization": MODES[self.mode][1].get("quantization")}

    def train(self, arrays, data, cotangents, implementation):
        return self.results(arrays, data, implementation)


def _in_eight_bits(program, number):
    case, mode = drawn_case(program, _EIGHT_BITS, number), Dice(program, 0, 6).pick(*MODES)
    plain = {"cap": None, "dropout": 0.0, "alibi": None, "bias": None, "max_logits": False}
    own = {"sizes": case.sizes[:1] * 2, "dtype": MODES[mode][0], "edit": _larger_values}
    return EightBitCase(**vars(case) | plain | own | {"ragged": None, "mode": mode})


def _larger_values(arrays):
    arrays["value"] *= 16  # An output in FP8 would else be subnormal.


def problem(program, number):
    if Dice(program, 0, 5).chance(0.08):
        return _in_eight_bits(program, number)
    static, traced = Dice(program, 0, 2), Dice(program, number + 1)
    if draw := static.pick(*[None] * 19, *[_server_step] * 5, _fp8):
        case = draw(f"program {program}, problem {number}", static, traced)
        return case if draw is _fp8 else _with_functions(case, program)
    scope = Dice(program, 0, 4).pick(*[_SCOPE] * 17, _LISTS, _LISTS, _LATENT)
    case = _with_functions(drawn_case(program, scope, number), program)
    if scope is _LATENT:
        # Reading dropout's mask takes values of their own.
        latent = {"sizes": (case.sizes[0], 512), "shares_value": True, "dropout": 0.0}
        return dataclasses.replace(case, **latent, lists=dataclasses.replace(case.lists, size=1))
    # cuDNN's delta comes from the rounded output, and a function's reference is in float32.
    is_mild = implementation_of(program) == "cudnn" or case.functions
    return case if is_mild else hardened(case, program + number)


def _with_functions(case, program):
    dice = Dice(program, 0, 3)
    if not dice.chance(0.12):
        return case
    functions = mixed(dice.pick(*SCORES), dice.pick(*MASKS, *[None] * len(MASKS)))
    return dataclasses.replace(case, functions=functions)


def implementation_of(program):
    return Dice(program, 0, 1).pick(*[None, "hopper", "cudnn"] * 3, "portable", "xla")


def _server_step(name, static, traced):
    form, kv_heads = static.pick("flat", "flat", "padded", "dense"), static.pick(1, 2, 3)
    size = static.pick(32, 64, 64, 80, 128, 128, 192, 256, 576)
    shares_pool = form != "dense" and static.chance(0.8 if size == 576 else 0.1)
    value_size = 512 if size == 576 else static.pick(size, size, min(size, 128))
    if not shares_pool and static.chance(0.12):
        value_size = 320  # Our decoding kernels refuse it, so other engines get caches too.
    heads = kv_heads * static.pick(1, 4, 7, 16)
    rows, tokens = static.pick(1, 3, 8, 30), static.pick(1, 1, 4, static.length(200))
    most_keys = _SCOPE.most_pairs // (rows * heads * tokens)
    most_keys = min(most_keys, 2 * _SCOPE.most_elements // (rows * kv_heads * size))
    keys = static.length(max(min(most_keys, 9000), 2))
    tokens = min(tokens, keys)
    # The first is the longest, so that the shapes stay the same.
    queries = traced.lengths(tokens, rows - 1)
    others = zip(queries, np.maximum(traced.lengths(keys, rows - 1), queries), strict=True)
    traces_window = static.chance(0.15)
    dice = traced if traces_window else static
    return ServerStep(
        name,
        ((tokens, keys), *((int(t), int(s)) for t, s in others)),
        form,
        heads=(heads, kv_heads),
        sizes=(size, value_size),
        page_size=static.pick(1, 5, 16, 16, 64, 128),
        dtype=static.pick(jnp.bfloat16, jnp.float16),
        stored=static.pick(*[None] * 6, *_FP8),
        shares_pool=shares_pool,
        causal=static.chance(0.8),
        window=(dice.length(keys), 0) if traces_window or static.chance(0.25) else None,
        traces_window=traces_window,
        cap=static.pick(None, None, None, 4.0),
        sinks=static.chance(0.25),
        alibi=static.chance(0.15),
        drafts=tokens * (form != "dense" and static.chance(0.2)),
        reproducible=static.chance(0.2),
        has_room=True,
        lists=static.pick(*[None] * 7, KeyLists(static.up_to(40), static.pick(1, 16, 64))),
    )


def _fp8(name, static, traced):
    size, lengths = static.pick(64, 128, 128, 96), (static.length(500), static.length(1000) + 64)
    kv_lengths = traced.lengths(lengths[1], 1) | 1 if static.chance(0.2) else None
    options = {"causal": static.chance(0.5), "kv_lengths": kv_lengths}
    return ServingCase(name, (1,), lengths, (4, 2), (size, size), static.pick(*_FP8), **options)

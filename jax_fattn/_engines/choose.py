"""The one choice among the engines. Lowering runs its answer, and `explain` prints it."""

import functools
from collections.abc import Callable
from typing import Any

from jax_fattn._engines import derivatives, other_gpus, speeds
from jax_fattn._engines.branches import again_after_nan, with_structure
from jax_fattn._engines.cudnn import engine as cudnn
from jax_fattn._engines.extras import with_extras, with_key_weights
from jax_fattn._engines.fp8 import with_wide_cache, with_wide_inputs
from jax_fattn._engines.hopper import backward, dbias, decode, eight_bits, forward, lists
from jax_fattn._engines.hopper.repeated_heads import with_repeated_heads
from jax_fattn._engines.native import decoding, lists_as_pages
from jax_fattn._engines.native.limits import SITE_FINDINGS, is_sliced, refusal_of_site
from jax_fattn._engines.native.packed_groups import with_packed_groups
from jax_fattn._engines.native.request import NativeRequest, for_our_kernels
from jax_fattn._engines.plan import OWN_ENGINES, Answer, Engine, Finding, Plan, Refusal, Request
from jax_fattn._engines.portable import decode as portable_decode
from jax_fattn._engines.portable import engine as portable
from jax_fattn._engines.portable import short
from jax_fattn._engines.xla import engine as xla
from jax_fattn._engines.xla import unfused
from jax_fattn._ffi.hardware import ANY_GPU, imitating, named_gpu
from jax_fattn._problem.errors import UnsupportedError, warn_once


def _plan_hopper(request: Any) -> Answer:
    if not request.is_backward:
        return forward.plan(request)
    return with_packed_groups(functools.partial(with_repeated_heads, backward.plan), request)


def _plan_unfused(request: Request) -> Answer:
    findings = unfused.limits(request)
    return Refusal(tuple(findings)) if findings else with_extras(unfused.plan, request)


_plan_portable = functools.partial(
    with_packed_groups, functools.partial(portable.plan, faster_dbias=dbias.faster_kernel)
)
_plan_short = functools.partial(short.plan, faster_dbias=dbias.faster_kernel)


def _plan_lists_as_pages(kernel: decoding.Kernel, request: NativeRequest) -> Answer:
    as_pages = functools.partial(lists_as_pages.plan, functools.partial(decoding.plan, kernel))
    return with_key_weights(as_pages, request)


# Each has its engine and its planner.
_KERNELS: dict[str, tuple[Engine, Callable[[Any], Answer]]] = {
    "decode": ("hopper", functools.partial(decoding.plan, decode.KERNEL)),
    "portable decode": ("portable", functools.partial(decoding.plan, portable_decode.KERNEL)),
    "hopper": ("hopper", functools.partial(with_wide_cache, _plan_hopper)),
    "portable": ("portable", functools.partial(with_wide_cache, _plan_portable)),
    "short": ("portable", _plan_short),
    "lists": ("hopper", functools.partial(with_wide_cache, lists.plan)),
    "decode lists": ("hopper", functools.partial(_plan_lists_as_pages, decode.KERNEL)),
    "portable decode lists": (
        "portable",
        functools.partial(_plan_lists_as_pages, portable_decode.KERNEL),
    ),
    "cudnn": ("cudnn", functools.partial(with_extras, cudnn.plan)),
    "unfused": ("xla", _plan_unfused),
    "xla": ("xla", functools.partial(with_extras, xla.plan)),
}
# The first that takes a request, and whose condition holds, runs it. But on a GPU that is no
# Hopper, other_gpus.py may give cuDNN what falls to the portable engine here.
_ORDER: list[tuple[str, Callable[[NativeRequest], bool] | None]] = [
    ("unfused", speeds.unfused_wins),
    ("short", speeds.short_wins),
    ("portable", speeds.portable_decodes_faster),
    ("decode", speeds.decoding_wins),
    ("portable", speeds.needs_splits),
    ("hopper", None),
    ("portable decode", speeds.portable_decoding_wins),
    ("portable", other_gpus.suits_mma_sync),
    ("decode", None),
    ("portable decode", None),
    ("decode lists", speeds.lists_decode_faster),
    ("lists", None),
    ("decode lists", None),
    ("portable decode lists", None),
    ("cudnn", None),
    ("xla", None),
]
# These are the kernels that each value of `implementation` allows.
_ALLOWED: dict[str | None, set[str]] = {
    None: set(_KERNELS),
    "hopper": {"decode", "hopper", "portable", "short", "lists", "decode lists"},
    "portable": {"portable", "portable decode", "short", "portable decode lists"},
    "cudnn": {"cudnn"},
    "xla": {"xla"},
}
_LEFT_OUT = Finding("tuning", "the tuning leaves it out.")


def choose(request: Request) -> Answer:
    if request.hardware and request.tuning.imitates:
        request = request.replace(hardware=imitating(request.hardware, request.tuning.imitates))
    if request.hardware and request.tuning.engine and request.options.implementation is None:
        request = request.replace(
            options=request.options.replace(implementation=request.tuning.engine)
        )
    if request.moves is not None:
        return derivatives.plan(_on_the_named_gpu(request), choose)
    if request.options.quantization is None and request.operands.descale is None:
        return with_structure(request, _ask_kernels)
    if isinstance(narrow := _ask_eight_bits(_on_the_named_gpu(request)), Plan):
        return narrow
    request = request.replace(options=request.options.replace(quantization=None))
    answer = with_wide_inputs(functools.partial(with_structure, plan=_ask_kernels), request)
    if isinstance(answer, Refusal):
        return answer
    text = f"computed in 16 bits. As for the 8-bit kernel, {narrow.findings[0].text[:-1]}"
    return answer.replace(rewrites=(text, *answer.rewrites))


def _ask_eight_bits(request: Request) -> Answer:
    if "eight bits" in request.tuning.without:
        return Refusal((_LEFT_OUT,))
    if (named := request.options.implementation) not in (None, "hopper"):
        return Refusal((Finding("engine", f'implementation="{named}" leaves it out.'),))
    if finding := refusal_of_site(request, "hopper", suggests_portable=False):
        return Refusal((finding,))
    ours = for_our_kernels(request)
    answer, is_forced = eight_bits.plan(ours), request.tuning.first == "eight bits"
    if isinstance(answer, Refusal) or is_forced or speeds.eight_bits_win(ours):
        return answer
    return Refusal((Finding("speed", "it would be no faster on a call of this size."),))


def _on_the_named_gpu(request: Request) -> Request:
    """Whoever compiles for a GPU that is not there, and names an engine, knows that it will do."""
    if request.hardware != ANY_GPU or (named := request.options.implementation) not in OWN_ENGINES:
        return request
    return request.replace(hardware=named_gpu("H100" if named == "hopper" else "A10G"))


def _ask_kernels(request: Request) -> Answer:
    request, named = _on_the_named_gpu(request), request.options.implementation
    direction = "backward" if request.is_backward else "forward"
    ours = functools.cache(lambda: for_our_kernels(request))

    @functools.cache
    def answer_of(name: str) -> Answer:
        engine, plan = _KERNELS[name]
        if {name, f"{name} {direction}"} & set(request.tuning.without):
            return Refusal((_LEFT_OUT,))
        if engine == "xla":
            return plan(request)
        if engine == "cudnn":
            return plan(request.replace(prefers_hopper=_would_be_ours_on_hopper(request)))
        finding = refusal_of_site(request, "hopper" if named == "hopper" else engine)
        return Refusal((finding,)) if finding else plan(ours())

    def cudnn_on(asked: Request) -> Answer:
        """It is asked about this request, and about the backward that may follow."""
        return answer_of("cudnn") if asked is request else _KERNELS["cudnn"][1](asked)

    def why_not_ours() -> Answer:
        is_portable = named == "portable" or (named is None and not request.is_on_hopper)
        if request.operands.key_indices is not None:
            on_hopper = "lists" if request.operands.page_table is None else "decode lists"
            return answer_of("portable decode lists" if is_portable else on_hopper)
        if request.operands.page_table is not None:
            return answer_of("portable decode" if is_portable else "decode")
        return answer_of("portable" if is_portable or request.is_wide else "hopper")

    forced = [(first, None)] if (first := request.tuning.first) in _KERNELS else []
    for name, condition in (*forced, *_ORDER):
        is_taken = name in _ALLOWED[named] and isinstance(answer_of(name), Plan)
        if is_taken and (condition is None or condition(ours())):
            break
    else:
        return why_not_ours() if named in OWN_ENGINES else answer_of(named or "xla")
    answer = answer_of(name)
    assert isinstance(answer, Plan)
    if named is None and answer.engine == "portable" and other_gpus.is_another_gpu(request):
        return other_gpus.choose(request, answer, cudnn_on)
    is_paged = request.operands.page_table is not None
    if name == "cudnn" and is_paged and request.is_default_on_a_known_gpu:
        safe = answer_of("xla")
        assert isinstance(safe, Plan)
        return again_after_nan(answer, safe)
    if not named and name == "xla" and isinstance(answer_of("portable"), Plan):
        return answer.replace(rewrites=(other_gpus.WHY_NOT_MMA_SYNC, *answer.rewrites))
    if named or name != "xla" or not isinstance(theirs := answer_of("cudnn"), Refusal):
        return answer
    *findings, (kind, text) = theirs.findings
    # Where our own kernels could run, their limit may be the easier one to keep.
    if isinstance(own := why_not_ours(), Refusal) and own.findings[0].name not in SITE_FINDINGS:
        text += f" As for our own kernels, {own.findings[0].text}"
    return answer.replace(refusals=(*findings, Finding(kind, text)))


def _would_be_ours_on_hopper(request: Request) -> bool:
    """A stored backward may then run our kernel, if the GPU that loads it is a Hopper."""
    operands = request.operands
    if request.hardware != ANY_GPU or not request.is_backward or request.options.implementation:
        return False
    if operands.has_mask_or_window or operands.changes_weights or is_sliced(request):
        return False
    options = request.options.replace(implementation="hopper")
    site = request.site._replace(is_export=False)
    return isinstance(_ask_kernels(request.replace(options=options, site=site)), Plan)


def run(request: Request) -> Any:
    """Emits the chosen plan. It raises if there is none, and warns if a GPU is left to XLA."""
    answer, hardware = choose(request), request.hardware
    if isinstance(answer, Refusal):
        reasons = " ".join(f"{text[0].upper()}{text[1:]}" for _, text in answer.findings)
        if request.options.implementation is None:
            raise UnsupportedError(f"No engine can run this call on {hardware}. {reasons}")
        raise UnsupportedError(
            f'implementation="{request.options.implementation}" cannot run this call on '
            f"{hardware or 'this device'}. {reasons} With implementation=None another engine takes "
            "it, and `python -m jax_fattn` checks the set-up."
        )
    for name, text in answer.refusals if hardware else ():
        warn_once(
            name,
            f"jax_fattn is using its slower XLA engine on {hardware}: {text} "
            'To choose that engine without this warning, pass implementation="xla".',
            request.options.traced_at,
        )
    return answer.run()

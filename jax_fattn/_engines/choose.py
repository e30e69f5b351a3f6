"""The one choice among the engines. Lowering runs its answer, and `explain` prints it."""

import functools
from typing import Any

from jax_fattn._engines.branches import with_structure
from jax_fattn._engines.cudnn import engine as cudnn
from jax_fattn._engines.extras import with_extras
from jax_fattn._engines.fp8 import with_wide_inputs
from jax_fattn._engines.hopper import engine as hopper
from jax_fattn._engines.plan import Answer, Finding, Plan, Planner, Refusal, Request
from jax_fattn._engines.xla import engine as xla
from jax_fattn._ffi.hardware import ANY_GPU, named_gpu
from jax_fattn._problem.errors import UnsupportedError, warn_once

_ENGINES: dict[str, Planner] = {
    "hopper": hopper.plan,
    "cudnn": functools.partial(with_extras, cudnn.plan),
    "xla": functools.partial(with_extras, xla.plan),
}


def choose(request: Request) -> Answer:
    return with_wide_inputs(functools.partial(with_structure, plan=_ask_engines), request)


def _ask_engines(request: Request) -> Answer:
    if (name := request.options.implementation) is None:
        return _fastest(request)
    return _ENGINES[name](request)


def _fastest(request: Request) -> Answer:
    ours = hopper.plan(request)
    if isinstance(ours, Plan) and ours.is_preferred:
        return ours
    if (
        request.hardware == ANY_GPU
        and request.is_backward
        and not request.operands.is_a_bias_to_cudnn
        and not request.operands.has_terms
    ):
        request = request.replace(prefers_hopper=_is_ours_on_hopper(request))
    theirs = _ENGINES["cudnn"](request)
    if isinstance(theirs, Plan):
        return theirs
    if isinstance(ours, Plan):
        return ours
    plain = _ENGINES["xla"](request)
    if isinstance(plain, Refusal):
        return plain
    *findings, (name, text) = theirs.findings
    # Where the Hopper engine could run, its limit may be the easier one to keep.
    if hopper.refusal_of_site(request) is None:
        text += f" As for the Hopper engine, {ours.findings[0].text}"
    return plain.replace(refusals=(*findings, Finding(name, text)))


def _is_ours_on_hopper(request: Request) -> bool:
    site = request.site._replace(is_export=False)
    return isinstance(hopper.plan(request.replace(hardware=named_gpu("H100"), site=site)), Plan)


def run(request: Request) -> Any:
    """Emits the chosen plan. It raises if there is none, and warns if a GPU is left to XLA."""
    answer, hardware = choose(request), request.hardware
    if isinstance(answer, Refusal):
        reasons = " ".join(f"{text[0].upper()}{text[1:]}" for _, text in answer.findings)
        raise UnsupportedError(
            f'implementation="{request.options.implementation}" cannot run this call on '
            f"{hardware or 'this device'}. {reasons} With implementation=None another engine takes "
            "it, and `python -m jax_fattn` checks the set-up."
        )
    for name, text in answer.refusals if hardware else ():
        warn_once(
            name,
            f"jax_fattn is using its slower XLA route on {hardware}: {text} "
            'To choose that route without this warning, pass implementation="xla".',
            request.options.traced_at,
        )
    return answer.run()

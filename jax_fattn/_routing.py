"""Decides, from types and shapes alone, whether cuDNN runs a problem and in what form."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from jax_fattn import _hopper, _limits
from jax_fattn._errors import UnsupportedError, warn_once
from jax_fattn._facts import Facts
from jax_fattn._hardware import Hardware
from jax_fattn._problem import Operands, Options
from jax_fattn._structure import Variant, cheaper_variants, with_spans_beside_ids


class Finding(NamedTuple):
    name: str
    text: str


class Verdict(NamedTuple):
    facts: Facts  # The problem to give cuDNN.
    rewrites: tuple[Finding, ...]
    refusals: tuple[Finding, ...]


def review(facts: Facts, hardware: Hardware) -> Verdict:
    """Applies the table to a call."""
    rewrites, refusals = [], []
    if not hardware.has_nvrtc:
        text = "cuDNN compiles its kernels with NVRTC, which is missing"
        refusals.append(Finding("NVRTC", f"{text}. Install it: pip install nvidia-cuda-nvrtc."))
    for rule in _limits.RULES:
        if not (rule.covers(hardware) and rule.applies(facts)):
            continue
        why = rule.why.format(f=facts)
        if rule.rewrite is None:
            refusals.append(Finding(rule.name, f"{why}. {rule.remedy}"))
        elif (rewritten := dataclasses.replace(facts, **rule.rewrite(facts))) != facts:
            rewrites.append(Finding(rule.name, why))
            facts = rewritten
    needed, available = facts.logits_bytes, hardware.memory_bytes
    if available is not None and isinstance(needed, int) and needed > available:
        option = "the gradient of bias" if facts.dbias else "reproducible=True"
        text = (
            f"{option} needs a workspace of {needed / 2**30:.1f} GiB for each head, and the device "
            f"has {available / 2**30:.1f} GiB. Do without it, or use shorter sequences."
        )
        refusals.append(Finding("workspace", text))
    return Verdict(facts, tuple(rewrites), tuple(refusals))


def judge(
    operands: Operands,
    options: Options,
    hardware: Hardware,
    backward: bool,
    with_dbias: bool = False,
    devices: int = 1,
) -> Verdict:
    dtype, bias = operands.query.dtype, operands.bias
    bias_dtype = None
    if bias is not None:
        bias_dtype = dtype if bias.dtype == dtype else jnp.dtype(jnp.float32)
    if has_dropout := options.dropout_rate > 0:
        # Each route and each launch has its own mask, so both directions must be treated alike.
        backward, with_dbias = True, bias is not None
    mask = operands.mask
    facts = Facts(
        dtype=dtype,
        q_len=operands.q_len,
        kv_len=operands.kv_len,
        qk_dim=operands.query.shape[-1],
        v_dim=operands.value.shape[-1],
        group=operands.q_heads // operands.kv_heads,
        q_heads=operands.q_heads,
        backward=backward,
        left=options.left,
        right=options.right,
        bottom_right=options.bottom_right,
        padding_mask=operands.has_lengths or operands.spans is not None,
        ragged=operands.spans is not None,
        page_size=None if operands.page_table is None else operands.key.shape[1],
        bias_dtype=bias_dtype,
        dbias=with_dbias,
        mask=mask is not None,
        key_mask=mask is not None and mask.shape[-3:-1] == (1, 1) and 2**-7 <= options.scale <= 1,
        segment_ids=operands.segment_ids is not None,
        soft_cap=options.soft_cap is not None,
        dropout=has_dropout,
        shared_dropout=options.shared_dropout,
        reproducible=options.reproducible,
    )
    verdict = review(facts, hardware)
    if backward and _hopper.runs_backward(operands, options, verdict.facts, hardware, devices):
        return verdict._replace(facts=dataclasses.replace(verdict.facts, prefers_hopper=True))
    # Where cuDNN is known to take it, a forward over segments also plans the one that compares ids.
    if options.capacities and not backward and hardware.arch == 90 and facts.widest <= 256:
        return verdict._replace(facts=dataclasses.replace(verdict.facts, plans_dense_twin=True))
    return verdict


def fused_variants(
    operands: Operands, options: Options, verdict_on: Callable[[Operands, Options], Verdict]
) -> list[Variant]:
    return [v for v in cheaper_variants(operands, options) if not verdict_on(*v[1:]).refusals]


def for_any_ids(
    operands: Operands,
    options: Options,
    hardware: Hardware,
    verdict_on: Callable[[Operands, Options], Verdict],
) -> Operands | None:
    """Operands with which our own backward takes any ids, so the host need not choose a kernel."""
    if _hopper.is_allowed(options, hardware) and (both := with_spans_beside_ids(operands, options)):
        facts, _, refusals = verdict_on(both, options)
        if facts.prefers_hopper and not refusals:
            return both
    return None


def report_refusal(verdict: Verdict, options: Options, hardware: Hardware) -> None:
    """Raises if cuDNN was required, and otherwise warns that XLA takes over."""
    if options.implementation == "cudnn":
        reasons = " ".join(f"{text[0].upper()}{text[1:]}" for _, text in verdict.refusals)
        raise UnsupportedError(
            f'implementation="cudnn" cannot run this call on {hardware}. {reasons} '
            "With implementation=None it falls back to XLA."
        )
    for name, text in verdict.refusals:
        warn_once(
            name,
            f"jax_fattn is using its slower XLA route on {hardware}: {text} "
            'To choose that route without this warning, pass implementation="xla".',
        )

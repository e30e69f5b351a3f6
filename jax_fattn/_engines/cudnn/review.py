"""Applies the table of limits to a request."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from jax_fattn._engines.cudnn import limits
from jax_fattn._engines.cudnn.facts import Facts
from jax_fattn._engines.plan import Finding, Request
from jax_fattn._ffi.hardware import Hardware


class Verdict(NamedTuple):
    facts: Facts  # The problem to give cuDNN.
    rewrites: tuple[Finding, ...]
    refusals: tuple[Finding, ...]


def review(facts: Facts, hardware: Hardware) -> Verdict:
    rewrites, refusals = [], []
    for rule in limits.RULES:
        if not (rule.covers(hardware) and rule.applies(facts)):
            continue
        why = rule.why.format(f=facts)
        if rule.rewrite is None:
            refusals.append(Finding(rule.name, f"{why}. {rule.remedy.format(cuda=hardware.cuda)}"))
            if rule in limits.SET_UP:
                return Verdict(facts, (), tuple(refusals))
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


def judge(request: Request) -> Verdict:
    operands, options = request.operands, request.options
    backward, with_dbias = request.is_backward, request.with_dbias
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
        group=operands.group,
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
        segment_ids=operands.segment_ids is not None,
        soft_cap=options.score.logits_soft_cap is not None,
        dropout=has_dropout,
        shared_dropout=options.shared_dropout,
        reproducible=options.reproducible,
    )
    assert request.hardware is not None
    return review(facts, request.hardware)

"""Compares a case's tangents and second derivatives with JAX's, of unfused attention."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_fattn._check.functions import on_all_pairs
from jax_fattn._check.reference import _FEW, _FLOAT32_STEPS
from tests.support.problems import remembered

VECTORS = ("query", "key", "value")


def _unfused(case, data, keep, store, factor):
    """`store` rounds an intermediate array, and `factor` one that is about to be multiplied."""
    visible, indices = case.visible(data), case._indices(data)
    distances = abs(case._by_sequence(data, case._ahead, int))
    functions, scale = case.functions, case.scale or case.sizes[0] ** -0.5
    store_logits = (lambda x: x) if case.has_wide_logits else store

    # As in the reference of gradients, the logits' gradient is rounded even if they are not.
    store_gradient = jax.custom_vjp(lambda x: x)
    store_gradient.defvjp(lambda x: (x, None), lambda _, dx: (store(dx),))

    def attend(arrays, is_trained):
        q, k, v = (factor(arrays[name]).swapaxes(-3, -2) for name in VECTORS)
        k, v = (jnp.repeat(x, case.heads[0] // case.heads[1], -3) for x in (k, v))
        x, shown = store_logits(scale * (q @ k.mT)), visible
        x = store_gradient(x) if is_trained else x
        if case.cap:
            x = store_logits(case.cap * jnp.tanh(x / case.cap))
        x += arrays.get("bias", 0)
        if case.alibi is not None:
            x -= (data | arrays)["alibi_slopes"][..., None, None] * distances
        tables = {name: arrays[name] for name in functions.shapes} if functions else {}
        if functions and functions.mask:
            shown &= on_all_pairs(functions.mask, tables, *indices)
        if functions and functions.score:
            x = on_all_pairs(functions.score, tables, jnp.where(shown, x, 0), *indices)
        shown &= x > -jnp.inf
        is_live = shown.any(-1, keepdims=True)
        x = jnp.where(shown, x, jnp.where(is_live, -jnp.inf, 0))
        if case.sinks:
            sinks = jnp.broadcast_to(arrays["sinks"][:, None, None], (*x.shape[:-1], 1))
            x = jnp.concatenate([x, sinks], -1)
        probs = jnp.where(is_live, jax.nn.softmax(x)[..., : case.lengths[1]], 0)
        out = store(factor(store(probs * keep)) @ v).swapaxes(-3, -2)
        return out, jnp.where(is_live[..., 0], jax.nn.logsumexp(x, -1), 0).mT

    return attend


def _derivatives(attend, trained, arrays, tangents, cotangents, moved):
    """With no `trained`, it gives the tangents of the results alone."""
    moving = {name: arrays[name] for name in tangents}
    _, (tout, tresidual) = jax.jvp(lambda x: attend(arrays | x, False), [moving], [tangents])
    found = {"tout": tout, "tresidual": tresidual}

    def gradients(moving, changed):
        own, given = arrays | moving, cotangents | changed

        def results(x):
            both = dict(zip(("out", "residual"), attend(own | x, True), strict=True))
            return {name: both[name] for name in given}

        return jax.vjp(results, {name: own[name] for name in trained})[1](given)[0]

    if trained:
        changed = {name: cotangents[name] for name in moved}
        _, grads = jax.jvp(gradients, [moving, changed], [tangents, moved])
        found |= {f"td{name}": x for name, x in grads.items()}
    return found


def _references(case, data, keep, trained, has_tf32, *inputs):
    """The exact results, and those of a few naive computations that round differently."""
    digits = jnp.finfo(case.dtype).nmant

    def compute(dtype, digits, factor_digits, inputs, stretch):
        def rounding(digits):
            return lambda x: jax.lax.reduce_precision(x * stretch, 8, digits) / stretch

        store = rounding(digits) if dtype == np.float32 else lambda x: x
        factor = (lambda x: jax.lax.reduce_precision(x, 8, 10)) if factor_digits else lambda x: x
        attend = _unfused(case, data, np.asarray(keep, dtype), store, factor)
        found = _derivatives(attend, trained, *jax.tree.map(lambda x: x.astype(dtype), inputs))
        return {name: x if name == "tresidual" else store(x) for name, x in found.items()}

    cpu = jax.default_device(jax.devices("cpu")[0])
    with cpu, jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        naive = jax.jit(functools.partial(compute, np.float32, digits, has_tf32))
        rough = [jax.device_get(naive(inputs, np.float32(x))) for x in (1, 1.1, 1.3, 1.7)]
        with jax.enable_x64():
            exact = jax.jit(functools.partial(compute, np.float64, None, False))(inputs, 1.0)
            return jax.device_get(exact), rough


def _mismatches(results, exact, rough, dtype):
    """The bound is twice the naive error and one rounding, as for gradients.

    That compares the greatest of many errors. A few numbers may be naively exact by luck, so for
    them the worst of the naive computations counts.
    """
    found = []
    for name, result in results.items():
        expected = exact[name]
        naive = max(abs(x[name] - expected).max() for x in rough[: 1 + 3 * (expected.size <= _FEW)])
        rounding = max(*(float(jnp.finfo(x).eps) for x in (dtype, result.dtype)), _FLOAT32_STEPS)
        allowed = 2 * naive + rounding * abs(expected).max(initial=1)
        if not (error := abs(np.asarray(result, np.float64) - expected).max()) <= allowed:
            found.append(f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed")
    return found


def check(case, route, moving=None, trained=None, spoil=lambda x: x):
    """`moving` name the arrays with a tangent, among them "out" and "residual" for the cotangents.

    `trained` name those whose gradients are differentiated. `spoil` changes what the route gets.
    """
    route.forget_calls()
    arrays, data, given = case.inputs()
    tangents, _, moved = dataclasses.replace(case, name=f"tangents of {case.name}").inputs()
    cotangents, moved = (
        {name: x for name, x in zip(("out", "residual"), pair, strict=True) if x is not None}
        for pair in (given, moved)
    )
    if moving is not None:
        tangents, moved = ({n: x for n, x in y.items() if n in moving} for y in (tangents, moved))
    trained = [*VECTORS, *["sinks"] * case.sinks] if trained is None else trained

    def attend(arrays, data):
        return case.attend(arrays, data, route.implementation)[:2]

    run = jax.jit(lambda data, *x: _derivatives(lambda y, _: attend(y, data), trained, *x))
    inputs = arrays, tangents, cotangents, moved
    placed = jax.block_until_ready(jax.device_put((data, *map(spoil, inputs))))
    route.poison()
    results, keep = jax.device_get(run(*placed)), 1.0
    if case.dropout:
        forward = jax.jit(lambda x: {"out": attend(x, data)[0]})
        keep = case._dropout_mask(forward, arrays) / (1 - case.dropout)
    is_exact = jax.config.jax_default_matmul_precision == "highest"
    has_tf32 = (route.has_tf32 or route.is_own) and case.dtype == jnp.float32 and not is_exact
    given = data, keep, trained, has_tf32, *inputs
    exact, rough = remembered(functools.partial(_references, case, *given), case, *given)
    assert _mismatches(results, exact, rough, case.dtype) == []

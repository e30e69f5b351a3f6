"""Attention and its gradients as the maths reads, for the self-check and the tests."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np


def _as_tf32(x: Any) -> Any:
    return ((x.view(np.uint32) + 0x1000) & np.uint32(0xFFFFE000)).view(np.float32)


@dataclasses.dataclass
class Reference:
    """Arrays are shaped as for `attention`. `visible` and `keep` broadcast to the logits."""

    query: Any
    key: Any
    value: Any
    dout: Any
    visible: Any = True
    bias: Any = None
    alibi: Any = 0.0  # Added with the bias, and has no gradient.
    scale: float | None = None
    soft_cap: float | None = None
    sinks: Any = None
    keep: Any = 1.0  # Dropout's mask, divided by the share that it keeps.
    dresidual: Any = None
    has_tf32: bool = False  # Naive float32 then rounds the factors of its products, as a GPU does.
    # Delta then comes from the rounded output, as in any backward that keeps no weights.
    keeps_only_out: bool = False
    xp: Any = np  # Or jax.numpy, with 64-bit types and without excess precision.

    def compute(
        self, rounded_to: Any = np.float64, with_gradients: bool = True
    ) -> dict[str, np.ndarray]:
        """In float64, or naively: with every intermediate array stored in a narrower dtype."""
        xp, wide = self.xp, np.float64 if rounded_to == np.float64 else np.float32

        def store(x: Any) -> np.ndarray:
            return xp.asarray(x).astype(rounded_to).astype(wide)

        def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return (
                _as_tf32(a) @ _as_tf32(b) if self.has_tf32 and rounded_to == np.float32 else a @ b
            )

        q, k, v, dout = (
            store(x).swapaxes(-3, -2) for x in (self.query, self.key, self.value, self.dout)
        )
        group = q.shape[-3] // k.shape[-3]
        k, v = (xp.repeat(x, group, -3) for x in (k, v))
        scale = q.shape[-1] ** -0.5 if self.scale is None else float(self.scale)

        x = capped = store(scale * dot(q, k.mT))
        if self.soft_cap is not None:
            x = capped = store(self.soft_cap * xp.tanh(x / self.soft_cap))
        if self.bias is not None:
            x = x + xp.asarray(self.bias).astype(wide)
        x = xp.where(self.visible, x + xp.asarray(self.alibi, wide), -np.inf)
        sink = -np.inf if self.sinks is None else xp.asarray(self.sinks).astype(wide)[:, None, None]
        is_live = xp.any(x > -np.inf, -1, keepdims=True)
        peak = xp.where(is_live, xp.maximum(x.max(-1, keepdims=True), sink), 0)
        total = xp.where(is_live, xp.exp(x - peak).sum(-1, keepdims=True) + xp.exp(sink - peak), 1)
        p, p_sink = store(xp.exp(x - peak) / total), xp.exp(sink - peak) / total * is_live

        out = store(dot(store(p * self.keep), v))
        results = {
            "out": out.swapaxes(-3, -2),
            "residual": xp.where(is_live, peak + xp.log(total), sink)[..., 0].mT,
            "max_logits": x.max((-2, -1)),
        }
        if not with_gradients:
            return results

        dp = store(dot(dout, v.mT)) * self.keep
        # Two forms of one sum. With a single key the first cancels dp without any rounding, which
        # no backward that keeps only the output can match.
        has_one_key = (x > -np.inf).sum(-1).max() <= 1
        sums = (terms.sum(-1, keepdims=True) for terms in (out * dout, p * dp))
        delta = xp.where(has_one_key | self.keeps_only_out, *sums)
        if self.dresidual is not None:
            delta = delta - xp.asarray(self.dresidual).astype(wide).mT[..., None]
        dx = dlogits = store(p * (dp - delta))
        if self.soft_cap is not None:
            dx = store(dx * (1 - (capped / self.soft_cap) ** 2))

        def sum_group(x: np.ndarray) -> np.ndarray:
            x = store(x).reshape(*x.shape[:-3], -1, group, *x.shape[-2:]).sum(-3)
            return store(x).swapaxes(-3, -2)

        results |= {
            "dquery": store(scale * dot(dx, k)).swapaxes(-3, -2),
            "dkey": sum_group(scale * dot(dx.mT, q)),
            "dvalue": sum_group(dot(store(p * self.keep).mT, dout)),
        }
        if self.bias is not None:
            shape = (1,) * (x.ndim - np.ndim(self.bias)) + np.shape(self.bias)
            shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
            results["dbias"] = store(dlogits.sum(shared)).reshape(np.shape(self.bias))
        if self.sinks is not None:
            results["dsinks"] = store(-p_sink * delta).sum((*range(x.ndim - 3), -2, -1))
        return results

    def errors(self, results: dict[str, Any], dtype: Any) -> dict[str, tuple[Any, Any]]:
        """Each result's, and what FlashAttention allows: twice the naive error and one rounding."""
        with_gradients = bool(set(results) - {"out", "residual", "max_logits"})
        exact, naive = (self.compute(x, with_gradients) for x in (np.float64, dtype))
        xp, found = self.xp, {}
        for name, result in results.items():
            actual, expected = xp.asarray(result).astype(np.float64), exact[name]
            if actual.shape != expected.shape:
                found[name] = np.inf, 0.0
                continue
            is_finite = xp.isfinite(expected)
            misses_infinity = xp.any(~is_finite & (actual != expected))
            actual, expected, rough = (
                xp.where(is_finite, x, 0) for x in (actual, expected, naive[name])
            )
            error = xp.where(misses_infinity, np.inf, abs(actual - expected).max(initial=0))
            # float32 sums and exponentials are a few steps off, whatever the dtype of the results.
            # A bias, and so its gradient, may be narrower than the rest.
            rounding = max(*(float(jnp.finfo(x).eps) for x in (dtype, result.dtype)), 2.0**-19)
            allowed = 2 * abs(rough - expected).max(initial=0)
            found[name] = error, allowed + rounding * abs(expected).max(initial=1)
        return found

    def mismatches(self, results: dict[str, Any], dtype: Any) -> list[str]:
        """The error is infinite for a wrong shape, or a number where there should be infinity."""
        return [
            f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"
            for name, (error, allowed) in self.errors(results, dtype).items()
            if not error <= allowed
        ]

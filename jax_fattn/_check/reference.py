"""Attention and its gradients as the maths reads, for the self-check and the tests."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# float32 sums and exponentials are a few steps off, whatever the dtype of the results.
_FLOAT32_STEPS = 2.0**-19
_FEW = 256


def _as_tf32(x: Any) -> Any:
    return ((x.view(np.uint32) + 0x1000) & np.uint32(0xFFFFE000)).view(np.float32)


def _vjp_in(dtype: Any, function: Callable[..., Any], *arrays: Any) -> tuple[Any, Any]:
    """Everything that goes in is cast to `dtype`, and NumPy arrays come out."""

    def cast(x: Any) -> Any:
        return jax.tree.map(lambda leaf: np.asarray(leaf, dtype), x)

    def in_dtype(cotangent: Any) -> Any:
        with jax.enable_x64(dtype == np.float64):
            return jax.device_get(pullback(cast(cotangent)))

    with jax.enable_x64(dtype == np.float64):
        result, pullback = jax.vjp(function, *cast(arrays))
    return np.asarray(result), in_dtype


def _table_spreads(pullback: Callable[[Any], Any], squares: Any) -> dict[str, Any]:
    """With random signs, the mean square of a sum is the sum of its terms' squares."""
    rng, terms = np.random.default_rng(0), np.sqrt(squares).astype(np.float32)
    signs = (rng.choice(np.array([-1, 1], np.float32), terms.shape) for _ in range(8))
    sums = [pullback(terms * x)[0] for x in signs]
    return {f"d{name}": np.square([x[name] for x in sums]).mean(0) for name in sums[0]}


@dataclasses.dataclass
class Reference:
    """Arrays are shaped as for `attention`. `visible` and `keep` broadcast to the logits."""

    query: Any
    key: Any
    value: Any
    dout: Any
    visible: Any = True
    bias: Any = None
    alibi: Any = 0.0  # Added with the bias.
    alibi_slopes: Any = None  # The slopes that `alibi` was made of, if they are trained.
    # It takes the tables and the logits, and JAX differentiates it.
    score_mod: Callable[[Any, Any], Any] | None = None
    tables: Any = None
    scale: float | None = None
    soft_cap: float | None = None
    sinks: Any = None
    keep: Any = 1.0  # Dropout's mask, divided by the share that it keeps.
    counts: Any = 1.0  # How often each key counts.
    key_weights: Callable[[Any], Any] | None = None  # It gets the probabilities of one such time.
    shares_value: bool = False  # The value is the key's start, whose gradient then has both.
    dresidual: Any = None
    has_tf32: bool = False  # Naive float32 then rounds the factors of its products, as a GPU does.
    has_wide_logits: bool = False  # Naive attention then keeps them in float32, as jax.nn does.
    has_rounded_delta: bool = False  # It then takes delta from its rounded output, as cuDNN does.
    xp: Any = np  # It may be jax.numpy, with 64-bit types and without excess precision.

    def compute(
        self, rounded_to: Any = np.float64, with_gradients: bool = True
    ) -> dict[str, np.ndarray]:
        """Computes in float64, or naively: with every intermediate array in a narrower dtype."""
        return self._results_and_spreads(rounded_to, with_gradients)[0]

    def _results_and_spreads(
        self, rounded_to: Any, with_gradients: bool
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """A spread is the root of the summed squares of a gradient's terms, before they cancel."""
        xp, wide = self.xp, np.float64 if rounded_to == np.float64 else np.float32

        def store(x: Any) -> np.ndarray:
            return xp.asarray(x).astype(rounded_to).astype(wide)

        def store_logits(x: Any) -> np.ndarray:
            return x if self.has_wide_logits else store(x)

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

        x = capped = store_logits(scale * dot(q, k.mT))
        if self.soft_cap is not None:
            x = capped = store_logits(self.soft_cap * xp.tanh(x / self.soft_cap))
        if self.bias is not None:
            x = x + xp.asarray(self.bias).astype(wide)
        x = xp.where(self.visible, x + xp.asarray(self.alibi, wide), -np.inf)
        if self.score_mod is not None:
            # A float32 sum over all pairs is exact enough only to judge 16 bits.
            of_function = np.float64 if self.query.dtype == np.float32 else np.float32
            before = np.where(self.visible, x, 0)
            after, pullback = _vjp_in(of_function, self.score_mod, self.tables, before)
            x = xp.where(self.visible, xp.asarray(after, wide), -np.inf)
        sink = -np.inf if self.sinks is None else xp.asarray(self.sinks).astype(wide)[:, None, None]
        is_live = xp.any(x > -np.inf, -1, keepdims=True)
        peak = xp.where(is_live, xp.maximum(x.max(-1, keepdims=True), sink), 0)
        weights = xp.exp(x - peak) * self.counts
        total = xp.where(is_live, weights.sum(-1, keepdims=True) + xp.exp(sink - peak), 1)
        p, p_sink = weights / total, xp.exp(sink - peak) / total * is_live

        out = store(dot(store(p * self.keep), v))
        results = {
            "out": out.swapaxes(-3, -2),
            "residual": xp.where(is_live, peak + xp.log(total), sink)[..., 0].mT,
            "max_logits": x.max((-2, -1)),
        }
        if self.key_weights is not None:
            results["key_weights"] = self.key_weights(store(xp.exp(x - peak) / total))
        if not with_gradients:
            return results, {}

        dp = store(dot(dout, v.mT)) * self.keep
        delta = (out * dout if self.has_rounded_delta else p * dp).sum(-1, keepdims=True)
        if self.dresidual is not None:
            delta = delta - xp.asarray(self.dresidual).astype(wide).mT[..., None]
        dx = dlogits = store(p * (dp - delta))
        squares, of_tables = xp.square(p * dp) + xp.square(p * delta), {}
        of_row = squares.sum(-1, keepdims=True)
        if self.score_mod is not None:
            of_tables = _table_spreads(pullback, squares) if wide == np.float64 else {}
            dtables, dx = pullback(dx)
            results |= {f"d{name}": x for name, x in dtables.items()}
            dx = dlogits = store(xp.where(p == 0, 0, dx))
            squares *= xp.where(p == 0, 0, xp.square(pullback(np.ones_like(before))[1]))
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
        if self.shares_value:
            widths = [(0, 0)] * (k.ndim - 1) + [(0, k.shape[-1] - v.shape[-1])]
            results["dkey"] = store(results["dkey"] + xp.pad(results.pop("dvalue"), widths))
        spreads = of_tables | {
            "dquery": scale**2 * (squares @ xp.square(k)),
            "dkey": scale**2 * group * (squares.mT @ xp.square(q)),
        }
        # In these rows two entries are nearly all of dS. They are opposite, and so round alike.
        own = xp.square(dx)
        is_pair = xp.square(own.sum(-1)) < 2.5 * xp.square(own).sum(-1)
        spreads["dquery of pairs"] = scale**2 * ((own * is_pair[..., None]) @ xp.square(k))

        def add_sum(name: str, shape: tuple[int, ...], terms: Any, squares: Any) -> None:
            """`shape` broadcasts to the logits."""
            shape = (1,) * (x.ndim - len(shape)) + shape
            shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
            results[f"d{name}"] = terms.sum(shared).reshape(np.shape(getattr(self, name)))
            spreads[f"d{name}"] = squares.sum(shared)

        if self.bias is not None:
            add_sum("bias", np.shape(self.bias), dlogits, squares)
            results["dbias"] = store(results["dbias"])
        if self.sinks is not None:
            shape = (*np.shape(self.sinks), 1, 1)
            add_sum("sinks", shape, store(-p_sink * delta), xp.square(p_sink) * of_row)
        if self.alibi_slopes is not None:
            slopes = xp.asarray(self.alibi_slopes, wide)[..., None, None]
            reach = self.alibi / slopes
            add_sum("alibi_slopes", slopes.shape, dlogits * reach, squares * xp.square(reach))
        return results, {name: xp.sqrt(x.max(initial=0)) for name, x in spreads.items()}

    def errors(self, results: dict[str, Any], dtype: Any) -> dict[str, tuple[Any, Any]]:
        """Each result's, and what is allowed: twice the naive error and one rounding.

        That compares the greatest of many errors. A sum into a few numbers may be naively exact by
        luck, so it is also allowed one rounding of each of its terms. A sum of two terms may be
        too, so its naive error counts as no less than the rounding of those.
        """
        with_gradients = bool(set(results) - {"out", "residual", "max_logits", "key_weights"})
        exact, spreads = self._results_and_spreads(np.float64, with_gradients)
        naive = self.compute(dtype, with_gradients)
        is_tf32 = self.has_tf32 and dtype == np.float32
        of_products = 2.0**-10 if is_tf32 else max(float(jnp.finfo(dtype).eps), _FLOAT32_STEPS)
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
            # A bias, and so its gradient, may be narrower than the rest.
            rounding = max(
                *(float(jnp.finfo(x).eps) for x in (dtype, result.dtype)), _FLOAT32_STEPS
            )
            unlucky = spreads.get(f"{name} of pairs", 0) * of_products / 2
            allowed = 2 * xp.maximum(abs(rough - expected).max(initial=0), unlucky)
            is_small_sum = expected.size <= _FEW and name not in ("dquery", "dkey")
            allowed += spreads.get(name, 0) * (of_products if is_small_sum else _FLOAT32_STEPS)
            found[name] = error, allowed + rounding * abs(expected).max(initial=1)
        return found

    def mismatches(self, results: dict[str, Any], dtype: Any) -> list[str]:
        """The error is infinite for a wrong shape, or a number where there should be infinity."""
        return [
            f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"
            for name, (error, allowed) in self.errors(results, dtype).items()
            if not error <= allowed
        ]

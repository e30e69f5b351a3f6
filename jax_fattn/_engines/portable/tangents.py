"""What the kernels of tangents take, and their calls. See docs/internals/tangents.md."""

from collections.abc import Iterator
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._engines.native import limits as shared
from jax_fattn._engines.native.call import Call, rewrites
from jax_fattn._engines.native.config import Config
from jax_fattn._engines.native.mod_source import score_source
from jax_fattn._engines.native.request import NativeRequest, is_exact
from jax_fattn._engines.plan import Answer, Finding, Plan, Refusal
from jax_fattn._engines.portable import short
from jax_fattn._engines.portable.engine import limits
from jax_fattn._engines.portable.passes import Passes, config_of, with_ids_as_mask
from jax_fattn._engines.portable.tangent_tilings import has_room_for_both, tiling_for
from jax_fattn._ffi.custom_call import Layout
from jax_fattn._ffi.layouts import Layouts, Shown
from jax_fattn._ffi.targets import HOPPER_TANGENTS, PORTABLE_TANGENTS
from jax_fattn._problem import Cotangents, Gradients, resize
from jax_fattn._problem.remainders import delta_of, less_dresidual, rounded
from jax_fattn._problem.tangents import MovedResults, OutputTangents, delta_tangent

Own = Literal["hopper", "portable"]
_MAY_MOVE = ("query", "key", "value", "bias", "slopes", "sinks")
_NO_ROOM = Finding(
    "shared memory",
    "this GPU's shared memory holds no tile of these heads beside their tangents. Use smaller "
    "heads, or 16 bits.",
)


def plan(given: NativeRequest, engine: Own) -> Answer:
    if findings := given.beyond(shared.DENSE) or list(_limits(given)):
        return Refusal(tuple(findings))
    request = with_ids_as_mask(_with_moved_terms(given))
    if findings := list(limits(request)):
        return Refusal(tuple(findings))
    configs = _configs(request, engine)
    if any(x.tiling is None for x in configs):
        return Refusal((_NO_ROOM,))

    def run() -> object:
        call = _TangentCall(request.replace(cotangents=_exact_cotangents(given)))
        return (
            call.of_forward(*configs)
            if configs[0].pass_ == "tangent"
            else call.of_backward(configs)
        )

    return Plan(engine, run, rewrites(request))


def _limits(request: NativeRequest) -> Iterator[Finding]:
    assert request.moves is not None
    for name, text in shared.unsliced_limits(request):
        yield Finding(name, f"for tangents and second derivatives {text}")
    if request.moves.outer is not None:
        text = "no kernel takes a jvp of a jvp. For second derivatives, take a jvp of a gradient."
        yield Finding("second tangent", text)
    if request.moves.results is None:
        return
    if request.with_dbias or request.with_dslopes or request.trained_terms:
        text = (
            "no kernel differentiates the gradient of a bias, of alibi_slopes or of a score_mod's "
            "arrays. Use jax.lax.stop_gradient on those that need none."
        )
        yield Finding("second derivative", text)
    if (mod := request.operands.score_mod) and not score_source(mod, None).adds:
        text = "the kernels take the second derivative of a score_mod only if it adds to the logit."
        yield Finding("second derivative", text)


def _with_moved_terms(request: NativeRequest) -> NativeRequest:
    assert request.moves is not None
    mod, tangents = request.operands.score_mod, request.moves.tangents
    if mod is None or tangents.score_mod is None or not tangents.terms:
        return request
    mod = mod.along(tangents.score_mod)
    operands = request.operands._replace(score_mod=mod)
    return request.replace(operands=operands, trained_terms=(len(mod.terms) - 1,))


def _configs(request: NativeRequest, engine: Own) -> list[Config]:
    """One for each pass, with its tiling if it has one."""
    operands, moves, hardware = request.operands, request.moves, request.hardware
    assert moves is not None and hardware is not None
    moving = [name for name in _MAY_MOVE if getattr(moves.tangents, name) is not None]
    if moves.results is not None and request.options.has_other_keys:  # The ring may have sinks.
        moving.append("sinks")
    moving += ["dout"] * (moves.results is not None and moves.results.dout is not None)
    config = config_of(request, "tangent").summing_terms(request)
    config = config.replace(
        moves=tuple(moving), uses_wgmma=engine == "hopper", has_exact_sums=False
    )
    config, passes = config.replace(has_centres=moves.centres is not None), ["tangent"]
    if moves.results is not None:
        passes = ["tdquery", "tdkey"]
        if moving != ["value"] or request.trained_terms:  # Else dvalue stays as it is.
            passes = ["tdquery", "tdkeys"] if has_room_for_both(config) else [*passes, "tdvalue"]

    def tiled(own: Config) -> Config:
        tiling = tiling_for(own, operands.q_len, operands.kv_len, hardware.shared_bytes)
        return own.replace(tiling=tiling and request.tuning.instead_of(tiling))

    return [tiled(config.replace(pass_=x)) for x in passes]


def _exact_cotangents(request: NativeRequest) -> Cotangents:
    """The forward of a short row keeps no remainders, so another is run that does."""
    given = request.cotangents
    assert given is not None and given.remainders is not None
    if request.is_wide or request.options.has_other_keys or not short.has_backward(request):
        return given
    exact = Passes(request.as_forward(), lambda *_: None).attend()
    assert exact.remainders is not None
    remainders = exact.remainders._replace(residual=given.remainders.residual)
    return given._replace(out=exact.out, remainders=remainders)


class _TangentCall(Call):
    def __init__(self, request: NativeRequest):
        super().__init__(request)
        assert request.moves is not None and request.cotangents is not None
        self._moves, self._cotangents = request.moves, request.cotangents
        self.named += self._shown_tangents().items()

    def of_forward(self, config: Config) -> OutputTangents:
        layouts, given, weights = self.layouts, self.request.operands, self._cotangents.sink_weights
        saved, sinks = self.saved(), self._moves.tangents.sinks
        if weights is not None:
            saved["sink_weights"] = layouts.like_residual(weights)
        if weights is not None and sinks is not None:
            weighted = jnp.where(weights == 0, 0, weights * sinks[..., None])
            saved["weighted_sinks"] = layouts.like_residual(weighted)
        if self._moves.centres is not None:
            saved["centres"] = layouts.like_residual(self._moves.centres)
        out, scalars = layouts.like_results(self.value_size)
        results = {"tout": out, "tlse": scalars}
        if has_next_bits := self._moves.has_next_bits(out.dtype):
            results["tout_remainder"] = Layout(out.shape, np.int8, out.order)
        got = self._run(config, saved, results)

        def as_given(x: Array) -> Array:
            return resize(x.reshape(*given.query.shape[:-1], -1), -1, given.value.shape[-1])

        next_bits = as_given(got["tout_remainder"]) if has_next_bits else None
        residual = got["tlse"].reshape(self._cotangents.residual.shape)
        return OutputTangents(as_given(got["tout"]), next_bits, residual)

    def of_backward(self, configs: list[Config]) -> Gradients:
        moved = self._moves.results
        assert moved is not None
        saved = {"dout": self.saved()["dout"]} | self._shown_scalars(moved)
        if moved.dout is not None:
            saved["tdout"] = self.layouts.like_query(resize(moved.dout, -1, self.value_size))
        layouts = dict(
            zip(("dquery", "dkey", "dvalue"), self.layouts.like_gradients(), strict=True)
        )
        got = {"dvalue": jnp.zeros_like(self.operands.value)}
        for config in configs:
            names = ("dkey", "dvalue") if config.pass_ == "tdkeys" else (str(config.pass_)[1:],)
            got |= self._run(config, saved, {name: layouts[name] for name in names})
        return Gradients(*self.vector_gradients(got))

    def _run(
        self, config: Config, saved: dict[str, Shown], results: dict[str, Layout]
    ) -> dict[str, Array]:
        target = HOPPER_TANGENTS if config.uses_wgmma else PORTABLE_TANGENTS
        return self.launch(target, config, saved, results, self.layouts.workspace_by_row(1))

    def _shown_tangents(self) -> dict[str, Shown]:
        """Each is shown as its operand is."""
        operands, tangents = self.operands, self._moves.tangents
        own = {name: x for name in _MAY_MOVE[:3] if (x := getattr(tangents, name)) is not None}
        padded: dict[str, Any] = {
            name: resize(x, -1, getattr(operands, name).shape[-1]) for name, x in own.items()
        }
        layouts = Layouts(operands._replace(**padded, slopes=tangents.slopes), self.request.site)
        vectors = zip(_MAY_MOVE, layouts.query_key_value(), strict=False)
        shown = {f"t{name}": x for name, x in vectors if name in own}
        if tangents.slopes is not None:
            shown["tslopes"] = dict(layouts.head_values())["slopes"]
        if tangents.bias is not None:
            shown["tbias"] = self.shown_bias(tangents.bias)
        return shown

    def _shown_scalars(self, moved: MovedResults) -> dict[str, Shown]:
        """Each query's `QueryScalars`, and their tangents."""
        given, layout = self._cotangents, self.layouts.like_query_scalars()
        if self.request.is_wide and not is_exact(self.request):  # TF32 has the digits of float16.
            given = given._replace(dout=rounded(given.dout, jnp.float16))
            moved = moved._replace(
                dout=None if moved.dout is None else rounded(moved.dout, jnp.float16)
            )
        is_dead, zero = given.residual == -jnp.inf, jnp.zeros_like(given.residual)

        def shown(*fields: Array) -> Shown:
            return jnp.stack([*fields, zero], -1).reshape(layout.shape), layout.order

        assert given.remainders is not None
        log2_remainder = jnp.where(
            is_dead, 0, given.remainders.residual / -np.log(2, dtype=np.float32)
        )
        delta = less_dresidual(delta_of(given), given.dresidual)
        moved_delta = less_dresidual(delta_tangent(given, moved), moved.dresidual)
        # Else XLA sums inside the kernel that stacks them, which takes ten times as long.
        delta, moved_delta = lax.optimization_barrier((delta, moved_delta))
        return {
            "scalars": shown(jnp.where(is_dead, jnp.inf, given.residual), delta, log2_remainder),
            "tscalars": shown(moved.residual, moved_delta, zero),
        }

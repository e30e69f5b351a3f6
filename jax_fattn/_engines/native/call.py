"""The arguments of a call to one of our own kernels. xla_ffi/handlers/decoder.cc reads them."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fattn._engines.native.config import ALIGNMENT, Config, aligned_sizes, has_unaligned_heads
from jax_fattn._engines.native.mask_cells import keeps_bits, surveyed
from jax_fattn._engines.native.masks import bits_alone, differs_within_group, mask_arguments
from jax_fattn._engines.native.mod_source import mask_source
from jax_fattn._engines.native.mod_terms import (
    gradient_layouts,
    main_diagonal,
    shown_terms,
    term_gradients,
)
from jax_fattn._engines.native.request import NativeRequest
from jax_fattn._ffi import native
from jax_fattn._ffi.custom_call import Layout
from jax_fattn._ffi.layouts import Layouts, Shown, scale_and_band
from jax_fattn._ffi.targets import MASK_CELLS
from jax_fattn._problem import (
    Gradients,
    Operands,
    Options,
    Remainders,
    Results,
    resize,
    sum_to_shape,
)
from jax_fattn._problem.mask_forms import KEY_ALIGNMENT, aligned_keys
from jax_fattn._problem.mods.mod import Mod
from jax_fattn._problem.remainders import sink_gradients
from jax_fattn._problem.visibility import with_band_in_window

_OPEN_SIDE = 2**40  # This is kOpen in xla_ffi/kernels/attention/band.h.
# These are the places of two fields of `QueryScalars`.
DELTA, DSLOPE = 1, 3

Named = list[tuple[str, Shown]]


def rewrites(
    request: NativeRequest, pads_cache: bool = True, shares_pool: bool = False
) -> tuple[str, ...]:
    operands, texts = request.operands, []
    sizes = operands.query.shape[-1], operands.value.shape[-1]
    if request.options.value_head_size not in (None, sizes[0]) and not shares_pool:
        texts.append("the values are copied out of the keys")
    if pads_cache and has_unaligned_heads(operands):
        texts.append(f"head sizes {sizes[0]} and {sizes[1]} are padded to multiples of {ALIGNMENT}")
    if operands.bias is not None and operands.kv_len % KEY_ALIGNMENT:
        texts.append(f"the bias's keys are padded to a multiple of {KEY_ALIGNMENT}")
    return tuple(texts)


def shape_of(request: NativeRequest, *configs: Config, **changes: int) -> native.Shape:
    """The whole call's, from which the native code sizes a workspace."""
    operands, shape = request.operands, native.Shape()
    fields = {
        "rows": math.prod(operands.batch),
        "kv_heads": operands.kv_heads,
        "group": operands.group,
        "q_len": operands.q_len,
        "kv_len": operands.kv_len,
        **dict(zip(("head_size", "value_size"), aligned_sizes(operands), strict=True)),
        "spans": 0 if operands.spans is None else operands.spans.shape[-2],
        "has_lengths": operands.has_lengths,
        "has_ids": operands.segment_ids is not None,
        "mask_differs_within_group": differs_within_group(operands),
        "is_paged": operands.page_table is not None,
        "multiprocessors": request.multiprocessors,
    }
    for name, x in (fields | changes).items():
        setattr(shape, name, x)
    shape.set_configs(*[*(x.source() for x in configs), "", ""][:2])
    return shape


class Call:
    """`key_tile` is for a kernel that holds so many keys, and so needs the mask transposed.

    A kernel that has no use for cells gets a request `with_one_mask`. Another's walks and splits
    start at cells, which have at least `least_cell` tokens.
    """

    def __init__(
        self,
        request: NativeRequest,
        key_tile: int | None = None,
        is_ordered: bool = False,
        ids_by_side: bool = True,
        has_cells: bool = True,
        pads_cache: bool = True,
        shares_pool: bool = False,
        least_cell: int = 1,
    ):
        given, options = with_band_in_window(request.operands, request.options)
        size, self.value_size = aligned_sizes(given)
        query, key, value = resize(given.query, -1, size), given.key, given.value
        if pads_cache:
            key, value = resize(key, -1, size), resize(value, -1, self.value_size)
        value = key if shares_pool else value
        self.request, self.operands = request, given._replace(query=query, key=key, value=value)
        self.layouts = layouts = Layouts(self.operands, request.site)

        self._attributes = {
            **scale_and_band(options, _OPEN_SIDE),
            "value_size": np.int64(self.value_size),
            "is_paged": layouts.is_paged,
            "multiprocessors": np.int64(request.multiprocessors),
            "counts_from_end": options.counts_from_end,
            "dropout_rate": np.float64(options.dropout_rate),
        }
        for name, mod in (("score_diagonal", given.score_mod), ("mask_diagonal", given.mask_mod)):
            self._attributes |= {name: np.int64(main_diagonal(mod))} if mod else {}
        if constants := options.score.constants(options.scale):
            self._attributes["constants"] = tuple(map(float, constants.values()))

        mask_terms = list(shown_terms(layouts, "mask_term", given.mask_mod))
        survey = functools.partial(self._survey, options, mask_terms)
        most_cells = request.tuning.most_cells
        mask = (
            mask_arguments(layouts, options, most_cells, survey, key_tile, is_ordered, least_cell)
            if has_cells
            else bits_alone(layouts)
        )
        self._attributes |= mask.attributes
        self.named = (
            mask_terms * (not keeps_bits(request))
            + layouts.row_values(ids_by_side)
            + layouts.head_values()
            + mask.named
        )
        self.named += shown_terms(layouts, "score_term", given.score_mod)
        if request.kept_keys is not None:
            self.named.append(("kept_keys", layouts.like_logits(request.kept_keys)))
        if given.bias is not None:
            self.named.append(("bias", self.shown_bias(given.bias)))

    def shown_bias(self, x: Array) -> Shown:
        x = lax.convert_element_type(x, str(Config.of(self.request).bias))
        return self.layouts.like_logits(resize(x, -1, aligned_keys(self.operands.kv_len)))

    def _survey(
        self, options: Options, terms: Named, operands: Operands, tile: tuple[int, int]
    ) -> Any:
        assert operands.mask_mod is not None
        config = Config(
            "float32", 0, 0, mask_mod=mask_source(operands.mask_mod), ptx=self.request.ptx
        )
        launch = functools.partial(
            self._launch, terms, MASK_CELLS, config, workspace=self.layouts.workspace_by_row(1)
        )
        return surveyed(self.layouts, operands, options, tile, keeps_bits(self.request), launch)

    def launch(self, *args: Any, **attributes: Any) -> dict[str, Array]:
        return self._launch(self.named, *args, **attributes)

    def _launch(
        self,
        named: Named,
        target: str,
        config: Config,
        operands: dict[str, Shown],
        results: dict[str, Layout],
        workspace: Layout | None,
        **attributes: Any,
    ) -> dict[str, Array]:
        typed = {name: np.int64(x) if type(x) is int else x for name, x in attributes.items()}
        typed |= {"config": config.source(), "results": ",".join(results), **self._attributes}
        named = [*named, *operands.items()]
        returned = self.layouts.call(target, [], named, [*results.values()], typed, workspace)
        return dict(zip(results, returned, strict=True))

    def forward(self, target: str, config: Config, row_bytes: int, **attributes: Any) -> Results:
        """Each row gets a workspace of so many bytes."""
        workspace = self.layouts.workspace_by_row(row_bytes)
        got = self.launch(target, config, {}, self.like_results(config), workspace, **attributes)
        return self.results(config, got)

    def like_results(self, config: Config) -> dict[str, Layout]:
        request = self.request
        out, scalars = self.layouts.like_results(self.value_size)
        wanted = {"out": out}
        wanted |= {"lse": scalars} if request.with_residual else {}
        wanted |= {"max_logits": scalars} if config.finds_max else {}
        if request.with_remainders:
            if not config.backward_sums_delta and not request.is_wide:
                wanted["out_remainder"] = dataclasses.replace(out, dtype=np.int8)
            wanted |= {"out_factor": scalars, "lse_remainder": scalars}
        return wanted

    def results(self, config: Config, got: dict[str, Array]) -> Results:
        request, given = self.request, self.request.operands

        def as_given(name: str) -> Any:
            if name not in got:
                return None
            if name not in ("out", "out_remainder"):
                return got[name].reshape(*given.batch, given.q_heads, given.q_len)
            return resize(got[name].reshape(*given.query.shape[:-1], -1), -1, given.value.shape[-1])

        remainders = Remainders(*map(as_given, ("out_remainder", "out_factor", "lse_remainder")))
        results = Results(*map(as_given, ("out", "lse", "max_logits")))
        if config.backward_sums_delta and not request.is_wide:
            remainders = remainders._replace(out=jnp.zeros_like(results.out, jnp.int8))
        return results._replace(remainders=remainders if request.with_remainders else None)

    def saved(self) -> dict[str, Shown]:
        """A backward takes these beside the operands."""
        layouts, cotangents = self.layouts, self.request.cotangents
        assert cotangents is not None and cotangents.remainders is not None
        out, residual, dout, dresidual, _, _ = cotangents
        next_bits, factor, remainder = cotangents.remainders
        vectors = {"out": out, "dout": dout, "out_remainder": next_bits}
        scalars = {
            "lse": residual,
            "dlse": dresidual,
            "out_factor": factor,
            "lse_remainder": remainder,
        }
        return {
            name: layouts.like_query(resize(x, -1, self.value_size))
            for name, x in vectors.items()
            if x is not None
        } | {name: layouts.like_residual(x) for name, x in scalars.items() if x is not None}

    def like_gradients(self) -> dict[str, Layout]:
        dquery, dkey, dvalue = self.layouts.like_gradients()
        dvalue = dataclasses.replace(dvalue, shape=(*dvalue.shape[:-1], self.value_size))
        return {"dquery": dquery, "dkey": dkey, "dvalue": dvalue}

    def gradients(self, got: dict[str, Array]) -> Gradients:
        """The gradients of query, key, value and the sinks, from a backward's results."""
        cotangents, sinks = self.request.cotangents, None
        if cotangents is not None and cotangents.sink_weights is not None:
            delta = got["scalars"][..., DELTA].reshape(cotangents.residual.shape)
            # In float32, the kernel's delta comes from a cotangent that is rounded to TF32.
            sinks = sink_gradients(cotangents, None if self.request.is_wide else delta)
        return Gradients(
            *self.vector_gradients(got), sinks=sinks, score_mod=self.term_gradients(got)
        )

    def vector_gradients(self, got: dict[str, Array]) -> tuple[Array, Array, Array]:
        dquery, dkey, dvalue = (
            resize(got[name].reshape(*x.shape[:-1], -1), -1, x.shape[-1])
            for name, x in zip(("dquery", "dkey", "dvalue"), self.request.operands[:3], strict=True)
        )
        return dquery, dkey, dvalue

    def term_sums(self, config: Config) -> dict[str, Layout]:
        """The results in which a kernel sums the gradients of the score_mod's terms."""
        if (mod := self.operands.score_mod) is None or config.score_mod is None:
            return {}
        return gradient_layouts(self.layouts, mod, config.score_mod.sums, config.has_exact_sums)

    def term_gradients(self, got: dict[str, Array]) -> Mod | None:
        mod = self.operands.score_mod
        return mod and term_gradients(mod, self.request.trained_terms, got)

    def slope_gradient(self, scalars: Array) -> Array | None:
        operands = self.operands
        if not self.request.with_dslopes or operands.slopes is None:
            return None
        shares = scalars[..., DSLOPE].reshape(*operands.batch, operands.q_heads, operands.q_len, 1)
        return sum_to_shape(shares, operands.slopes.shape)

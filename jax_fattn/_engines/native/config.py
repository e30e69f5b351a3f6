"""All that tells one compiled kernel from another, by name. It reaches NVRTC as source text."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jax_fattn._engines.native.mask_cells import keeps_bits
from jax_fattn._engines.native.mod_source import ModSource, mask_source, score_source
from jax_fattn._engines.native.request import NativeRequest, is_exact
from jax_fattn._problem import Operands

ALIGNMENT = 8  # Head sizes are padded to multiples of this, since strides are of 16 bytes.
# Only these names, ours and numbers become source text.
_TYPES = {
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "Float32",
    "float8_e4m3fn": "E4M3",
    "float8_e5m2": "E5M2",
}
_PASSES = (
    *("forward", "dquery", "dkeys", "backward", "dbias", "short_forward", "short_backward"),
    *("tangent", "tdquery", "tdkey", "tdvalue", "tdkeys"),
)
_WORDS = _TYPES | {x: x for x in _PASSES}


def aligned_sizes(operands: Operands, multiple: int = ALIGNMENT) -> tuple[int, int]:
    size, value_size = operands.query.shape[-1], operands.value.shape[-1]
    return size + -size % multiple, value_size + -value_size % multiple


def has_unaligned_heads(operands: Operands) -> bool:
    return (operands.query.shape[-1], operands.value.shape[-1]) != aligned_sizes(operands)


@dataclasses.dataclass(frozen=True)
class Config:
    """Each field becomes a macro with its name in capitals, and so does each of the tiling's."""

    element: str
    head_size: int
    value_size: int
    tiling: Any = None  # Each family has a dataclass of its own.

    # The score, and dropout.
    constants: tuple[str, ...] = ()  # The macro of each is its index.
    bias: str | None = None
    bias_has_lines: bool = False  # It has one for each query.
    has_kept_keys: bool = False
    has_slopes: bool = False
    has_scales: bool = False
    has_dropout: bool = False
    score_mod: ModSource | None = None
    has_aligned_keys: bool = False  # Tiles of a forward with a score_mod start at even keys.
    has_exact_sums: bool = False  # The gradients of its terms do not depend on an order.

    mask_mod: ModSource | None = None
    has_mask: bool = False
    asks_mask: bool = False  # It has no cells, or they alone do not say what is hidden.
    has_ids: bool = False  # A forward with no mask cuts its rows into runs of ids.
    finds_max: bool = False
    finds_key_weights: bool = False
    keeps_remainders: bool = False

    shares_pool: bool = False  # A value is the start of its key, and is not loaded again.
    stores_dbias: bool = False
    is_exact: bool = False  # A product of float32 takes three of TF32.

    has_partner: bool = False  # Two blocks of a Hopper share each item, by slices of its features.
    is_ordered: bool = False  # Equal calls give equal bits.
    pass_: str | None = None  # A family with several main kernels compiles this one.
    # Only the Hopper forward has these.
    has_int8_logits: bool = False
    has_fp8_values: bool = False  # The weights are FP8 too.
    sums_exactly: bool = False  # The residual of FP8 inputs is not that of the rounded weights.
    # Only the Hopper backward has these.
    owns_rows: bool = False  # A block takes all the keys of a head.
    leaves_dquery: bool = False  # XLA makes it from the stored dS.
    has_one_step: bool = False  # One tile holds all the queries of a key/value head.
    # Only the decoding kernel has these.
    stored: str | None = None  # The cache has this dtype, and these sizes.
    stored_head_size: int | None = None
    stored_value_size: int | None = None
    has_few_vectors: bool = False  # A key/value head has at most eight, which halves the softmax.
    # Only the portable kernels have these.
    ptx: int | None = None  # They are compiled as for this older architecture.
    is_split: bool = False
    backward_sums_delta: bool = False  # It is short, so the output needs no remainder.
    has_steps: bool = False  # A short backward's queries take several tiles.
    # Only the kernels of tangents have these.
    moves: tuple[str, ...] = ()  # These operands have a tangent. Each gets a macro.
    has_centres: bool = False
    uses_wgmma: bool = False

    @classmethod
    def of(cls, request: NativeRequest, **own: Any) -> "Config":
        operands, options, bias = request.operands, request.options, request.operands.bias
        score, mask = operands.score_mod, operands.mask_mod
        return cls(
            operands.query.dtype.name,
            *aligned_sizes(operands),
            constants=tuple(options.score.constants(options.scale)),
            bias=None if bias is None else bias.dtype.name if bias.itemsize == 2 else "float32",
            bias_has_lines=bias is not None and bias.shape[-2] > 1,
            has_kept_keys=request.kept_keys is not None,
            has_slopes=operands.slopes is not None,
            has_scales=operands.scales is not None,
            has_dropout=operands.seeds is not None,
            score_mod=score_source(score, () if request.is_backward else None) if score else None,
            mask_mod=mask_source(mask) if mask and not keeps_bits(request) else None,
            has_mask=operands.has_any_mask,
            finds_max=options.return_max_logits,
            keeps_remainders=request.with_remainders,
            is_exact=is_exact(request),
        ).replace(**own)

    def replace(self, **changes: Any) -> "Config":
        return dataclasses.replace(self, **changes)

    def summing_terms(self, request: NativeRequest) -> "Config":
        """This kernel is the one that makes the gradients of the score_mod's terms."""
        if (mod := request.operands.score_mod) is None or not request.trained_terms:
            return self
        source = score_source(mod, request.trained_terms)
        return self.replace(score_mod=source, has_exact_sums=request.options.reproducible)

    def of_a_slice(self, slices: int) -> "Config":
        """Its sizes are those that one of so many slices is multiplied as."""
        if slices == 1:
            return self
        size, value_size = (16 * -(-x // (16 * slices)) for x in (self.head_size, self.value_size))
        return self.replace(head_size=size, value_size=value_size)

    @property
    def features(self) -> int:
        return self.head_size + self.value_size

    @property
    def element_bytes(self) -> int:
        return jnp.dtype(self.element).itemsize

    @property
    def has_eight_bits(self) -> bool:
        return self.has_int8_logits or self.has_fp8_values

    @property
    def bias_bytes(self) -> int:
        return 0 if self.bias is None else jnp.dtype(self.bias).itemsize

    @property
    def reads_score_arrays(self) -> bool:
        arrays = (self.bias, self.score_mod, self.mask_mod)
        return any(arrays) or self.has_slopes or self.has_scales or self.has_dropout

    def source(self) -> str:
        """A flag that is not set is left out, so a new option changes no other variant."""
        macros = vars(self) | (vars(self.tiling) if self.tiling else {})
        macros |= {name: index for index, name in enumerate(self.constants)}
        macros |= {f"moves_{name}": True for name in self.moves}
        mods = [macros.pop(name) for name in ("score_mod", "mask_mod")]
        return "".join(x.macros for x in mods if x) + "".join(
            f"#define {name.upper().rstrip('_')} {_WORDS[x] if isinstance(x, str) else int(x)}\n"
            for name, x in macros.items()
            if name not in ("tiling", "constants", "moves") and x is not None and x is not False
        )

"""A block of logits in the XLA engine, and the loop over such blocks.

In einsums, `k` is a key/value head, `g` a query head of its group, `t` a query and `s` a key.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fattn._engines.xla.cpu_fusion import kept_apart
from jax_fattn._problem import (
    MASKING_BIAS,
    Operands,
    Options,
    accumulator_dtype,
)
from jax_fattn._problem.mask_forms import (
    QUERIES_PER_WORD,
    in_blocks,
    in_ranges,
    unpacked,
)
from jax_fattn._problem.mods.mod import Mod
from jax_fattn._problem.visibility import own_keys, visible_keys

QUERIES_PER_BLOCK = 256
_QUERY_SIDE, _KEY_SIDE = 0, 1


class Block(NamedTuple):
    """Whatever differs between queries. Queries are always the last dimension but one."""

    query: Array  # [*B, K, G, t, D]
    position: Array  # [t, 1]
    first_key: Array | None  # [*B, 1, 1, t, 1]. None for zero.
    end_key: Array  # It is one past the last, so the zeros that pad the last block see no key.
    ranges: Array | None
    ids: Array | None
    bias: Array | None  # It is None too where all queries share it.
    mask: Array | None  # It may be its bits, with a line for 16 queries.
    own_key: Array | None  # [*B, 1, 1, t, 1], for ALiBi.
    key_indices: Array | None  # [*B, K, 1, t, count]


class Keys(NamedTuple):
    """Whatever differs between keys. Except in `key` and `value`, they are the last dimension."""

    key: Array  # [*B, K, s, D]. Listed keys have an axis of queries too, here and in the rest.
    value: Array
    # int32 [*B, K, 1, 1, s], which may share the batch and the heads. Or of a run, the first.
    position: Array | int
    ids: Array | None
    bias: Array | None  # It is None too where it differs between queries.
    mask: Array | None

    def positions(self, shape: tuple[int, ...]) -> Array:
        """Those of a run get the whole shape: a GPU's softmax is slower with a shared mask."""
        if isinstance(self.position, int):
            return lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) + self.position
        return self.position


class Logits(NamedTuple):
    """[*B, K, G, t, s]"""

    masked: Array
    derivative: Array | None  # This is the score's, unless that is linear.
    is_shown: Array | None  # With a bias: the key is visible, and the bias does not mask it.
    # It takes the gradient of the logits through the score_mod, and gives that of its terms too.
    past_mod: Callable[[Array, Mod], tuple[Array, Mod]]


class BlockLoop:
    """The parts that the forward and the backward have in common."""

    def __init__(self, operands: Operands, options: Options):
        self.operands, self.options = operands, options
        self.dtype = operands.query.dtype
        self.wide = accumulator_dtype(self.dtype)
        bits = operands.mask_bits
        mask = operands.mask if bits is None else bits[..., : operands.kv_len]
        self.bias, self.mask, self.ranges, self.blocks = (
            None if x is None else self.split_heads(x)
            for x in (operands.bias, mask, operands.key_ranges, operands.block_mask)
        )
        mods = operands.score_mod, operands.mask_mod
        self.score_mod, self.mask_mod = jax.tree.map(self.split_heads, mods)

    def split_heads(self, x: Array) -> Array:
        """[*B, N or 1, ., .] to [*B, K, G, ., .]."""
        kv_heads = 1 if x.shape[-3] == 1 else self.operands.kv_heads
        return x.reshape(*x.shape[:-3], kv_heads, x.shape[-3] // kv_heads, *x.shape[-2:])

    def heads_first(self, x: Array) -> Array:
        return self.split_heads(x.swapaxes(-3, -2))

    def dot(self, spec: str, a: Array, b: Array) -> Array:
        return self._product(spec)(a.astype(self.dtype), b.astype(self.dtype))

    def _product(self, spec: str) -> Callable[[Array, Array], Array]:
        is_listed, wide = self.operands.key_indices is not None, self.wide
        spec = spec.replace("ksd", "ktsd") if is_listed else spec
        precision = self.options.precision

        def product(a: Array, b: Array) -> Array:
            return kept_apart(
                jnp.einsum(spec, a, b, preferred_element_type=wide, precision=precision)
            )

        if not is_listed:
            return product
        # XLA's CPU compiler lacks some of these products in bfloat16.
        return functools.partial(
            lax.platform_dependent,
            cpu=lambda a, b: product(a.astype(wide), b.astype(wide)),
            default=product,
        )

    def scaled(self, x: Array) -> Array:
        """Scales [*B, ...]."""
        if (scales := self.operands.scales) is None:
            return x * self.options.scale
        return x * (self.options.scale * jnp.expand_dims(scales, range(scales.ndim, x.ndim)))

    def weigh(self, weights: Array, value: Array, total: Array) -> Array:
        """`weights @ value / total`, differentiated as if the weights were divided first.

        The weights' cotangent and the total's then come from one unrounded product. They nearly
        cancel, and whatever they leave is multiplied by any offset that the keys share.
        """
        # The rules outlive this trace, so they must not hold `self` and its arrays.
        dtype, product = self.dtype, self._product("...kgts,...ksd->...kgtd")

        @jax.custom_jvp
        def narrow(weights: Array, value: Array, total: Array) -> Array:
            return product(weights.astype(dtype), value.astype(dtype)) / total

        def unrounded(weights: Array, value: Array, total: Array) -> Array:
            # The cotangent of a hidden key's weight may have overflowed.
            return product(jnp.where(weights == 0, 0, weights / total), value)

        narrow.defjvp(lambda x, dx: (narrow(*x), jax.jvp(unrounded, x, dx)[1]))
        return narrow(weights, value, total)

    def per_query(self) -> Block:
        operands = self.operands
        first, last = visible_keys(operands, self.options)
        ids, indices = operands.segment_ids, operands.key_indices
        sees_start = all(x is None for x in (self.options.left, operands.window, operands.spans))
        bias, mask = (
            x if x is not None and x.shape[-2] == operands.q_len else None
            for x in (self.bias, self.mask)
        )
        return Block(
            query=self.heads_first(operands.query),
            position=jnp.arange(operands.q_len, dtype=jnp.uint32)[:, None],
            first_key=None if sees_start else first[..., None, None, :, None],
            end_key=last[..., None, None, :, None] + 1,
            ranges=self.ranges,
            ids=None if ids is None else ids[..., None, None, :, None],
            bias=bias,
            mask=mask if operands.mask_bits is None else self.mask,
            own_key=None
            if operands.slopes is None
            else own_keys(operands, self.options)[..., None, None, :, None],
            key_indices=None if indices is None else indices.swapaxes(-3, -2)[..., None, :, :],
        )

    def per_key(self, block: Block) -> Keys:
        """Key and value come as they are stored, and the caller lays them out."""
        ids = self.operands.key_ids
        return Keys(
            key=self.operands.key,
            value=self.operands.value,
            position=0,
            ids=None if ids is None else ids[..., None, None, None, :],
            bias=self.bias if block.bias is None else None,
            mask=self.mask if block.mask is None else None,
        )

    def block_size(self, most: int = QUERIES_PER_BLOCK) -> int:
        q_len = self.operands.q_len
        return even_share(q_len, -(-q_len // most)) if isinstance(q_len, int) else most

    def scan(
        self,
        step: Callable[[Any, Any], tuple[Any, Any]],
        carry: Any,
        rows: Any,
        most: int = QUERIES_PER_BLOCK,
    ) -> Any:
        """`lax.scan` over blocks of the last dimension but one of `rows`, padded with zeros."""
        q_len = self.operands.q_len
        if isinstance(q_len, int) and q_len <= most:
            return step(carry, rows)
        blocks, size = -(-q_len // most), self.block_size(most)

        def cut(x: Array) -> Array:
            lines = size if x.shape[-2] == q_len else size // QUERIES_PER_WORD
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, blocks * lines - x.shape[-2]), (0, 0)])
            return jnp.moveaxis(x.reshape(*x.shape[:-2], blocks, lines, x.shape[-1]), -3, 0)

        def join(x: Array) -> Array:
            x = jnp.moveaxis(x, 0, -3).reshape(*x.shape[1:-2], blocks * size, x.shape[-1])
            return lax.slice_in_dim(x, 0, q_len, axis=x.ndim - 2)

        carry, results = lax.scan(step, carry, jax.tree.map(cut, rows))
        return carry, jax.tree.map(join, results)

    def logits(self, block: Block, keys: Keys) -> Logits:
        x = self.scaled(self.dot("...kgtd,...ksd->...kgts", block.query, keys.key))
        position = keys.positions(x.shape)
        visible = position < block.end_key
        if block.first_key is not None:
            visible &= position >= block.first_key
        if (mask := keys.mask if block.mask is None else block.mask) is not None:
            visible &= mask if mask.dtype == bool else unpacked(mask, x.shape[-2])
        if block.ranges is not None:
            visible &= in_ranges(block.ranges, position)
        if self.blocks is not None and (size := self.options.block_size) is not None:
            columns = keys.positions((1,) * (x.ndim - 1) + x.shape[-1:])
            visible &= in_blocks(self.blocks, size, block.position[:, 0], columns)
        if block.ids is not None:
            visible &= (block.ids == keys.ids) & (block.ids >= 0)
        if self.mask_mod is not None:
            visible &= self.mask_mod.on_pairs(*self._indices(block, keys, x.shape))
        derivative, is_shown = None, None
        if not (score := self.options.score).is_linear:
            x = jnp.where(visible, x, 0)  # Padding may have overflowed.
            x, derivative = jax.jvp(score, [x], [jnp.ones_like(x)])
        if (bias := keys.bias if block.bias is None else block.bias) is not None:
            bias = bias.astype(self.wide)
            x, is_shown = x + bias, visible & ~(bias < MASKING_BIAS)
        if (slopes := self.operands.slopes) is not None:
            x = x - self.split_heads(slopes) * self.distances(block, position)
        modded = functools.partial(self._modded, self._indices(block, keys, x.shape), visible)
        past_mod = functools.partial(self._past_mod, modded, x)
        x = x if self.score_mod is None else modded(x, self.score_mod)
        # XLA drops a select that hides nothing, and would then fuse the last product with the
        # subtraction that follows. Unrounded, a huge logit does not cancel its own maximum.
        masked = jnp.where(visible & (x != -jnp.inf), x, -jnp.inf)
        return Logits(masked, derivative, is_shown, past_mod)

    def _indices(self, block: Block, keys: Keys, shape: tuple[int, ...]) -> tuple[Array, Array]:
        query = jnp.expand_dims(block.position.astype(jnp.int32), range(len(shape) - 2))
        return query, keys.positions((1,) * (len(shape) - 1) + shape[-1:])

    def _modded(self, indices: tuple[Array, Array], visible: Array, x: Array, mod: Mod) -> Array:
        logit = jnp.where(visible, x, 0).astype(jnp.float32)  # Padding may have overflowed.
        # A pair that it hides passes no gradient on, even if its derivative there is NaN.
        counts = visible & (lax.stop_gradient(mod.on_pairs(*indices, logit)) != -jnp.inf)
        logit = jnp.where(counts, logit, lax.stop_gradient(logit))
        result = mod.on_pairs(*indices, logit, counts, self.options.reproducible)
        return jnp.where(visible, result.astype(x.dtype), x)

    def _past_mod(
        self, modded: Callable[[Array, Mod], Array], x: Array, dx: Array, trained: Mod
    ) -> tuple[Array, Mod]:
        def of_trained(x: Array, own: Mod) -> Array:
            return modded(x, self.score_mod.with_trained(own))

        numbers = [i for i, term in enumerate(trained.terms) if term is not None]
        return jax.vjp(of_trained, x, self.score_mod.trained(numbers))[1](dx)

    def distances(self, block: Block, position: Array) -> Array:
        """ALiBi's."""
        assert block.own_key is not None
        return abs(block.own_key - position).astype(self.wide)

    def drop(self, block: Block, keys: Keys, x: Array) -> Array:
        if self.operands.seeds is None:
            return x
        return jnp.where(self.keeps(block, keys, x.shape), x / (1 - self.options.dropout_rate), 0)

    def keeps(self, block: Block, keys: Keys, shape: tuple[int, ...]) -> Array:
        """Dropout's mask, which is that of our own kernels. So a derivative may run on either."""
        seeds = self.operands.seeds
        assert seeds is not None
        seeds = self.split_heads(seeds[..., None, :])
        queries, columns = self._indices(block, keys, shape)
        product = _dropout_words(seeds, _QUERY_SIDE, queries) * _dropout_words(
            seeds, _KEY_SIDE, columns
        )
        return product >= jnp.uint32(int(self.options.dropout_rate * 2**32))


def _dropout_words(seeds: Array, side: int, tokens: Array) -> Array:
    """This is DropoutWord in xla_ffi/kernels/attention/dropout.h."""
    x = (2 * tokens.astype(jnp.uint32) + side + seeds[..., :1]) * jnp.uint32(0x9E3779B1)
    x = (x ^ x >> 15 ^ seeds[..., 1:]) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return (x ^ x >> 16) | 1


def even_share(total: int, parts: int) -> int:
    """The share is in multiples of 16, which matrix products like."""
    return -(-total // (16 * parts)) * 16


def tokens_first(x: Array) -> Array:
    """[*B, K, G, T, D] to [*B, T, N, D]."""
    return merge_heads(x).swapaxes(-3, -2)


def merge_heads(x: Array) -> Array:
    return x.reshape(*x.shape[:-4], x.shape[-4] * x.shape[-3], *x.shape[-2:])

"""Random functions of indices, each the same for one seed."""

import operator
import random

import jax
import jax.numpy as jnp

from jax_fattn._check.functions import Functions

SHAPES = {"of_head": ("N",), "of_token": ("B", "N", "S"), "short": (11,), "square": ("N", 5, 6)}

_SMALL, _HUGE = (-7, -1, 1, 2, 3, 5, 16, 37, 64, 100), (2**31 - 1, -(2**31), 8_000_000, 65_537)
_ON_INTEGERS = [
    *(operator.add, operator.sub, operator.sub, operator.mul, jnp.minimum, jnp.maximum),
    *(operator.and_, operator.xor, lambda x, y: abs(x) - y, lambda x, y: -x + jnp.sign(y)),
    lambda x, y: x**2 + y**2,
    lambda x, y: abs(jnp.minimum(x ^ y, 3)),
    lambda x, y: (x.astype(jnp.int8) + y.astype(jnp.int8)).astype(jnp.int32),
    lambda x, y: (x.astype(jnp.uint32) - y.astype(jnp.uint32) >> 3).astype(jnp.int32),
    lambda x, y: (x.astype(jnp.float32) * 0.5 - y).astype(jnp.int32),
    operator.floordiv,
    operator.mod,
]
_BY_A_NUMBER = [
    operator.floordiv,
    operator.mod,
    operator.mul,
    operator.add,
    lambda x, n: x >> n % 9,
]
_COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
# Each is smooth where the tests evaluate it, and keeps ordinary numbers ordinary.
_OF_ONE_FLOAT = [
    *(jnp.tanh, jnp.sin, jnp.cos, jax.nn.sigmoid, jax.nn.softplus, jax.nn.silu, jax.nn.gelu),
    *(jnp.arctan, jax.lax.erf, operator.neg, jax.jit(lambda x: x / 3), jax.nn.soft_sign),
    *(lambda x: jnp.log1p(x * x), lambda x: jnp.exp(-(x**2) / 4), lambda x: jnp.sqrt(1 + x**2)),
    lambda x: jax.lax.rsqrt(2 + jnp.square(x)),
]
_OF_TWO_FLOATS = [
    *(operator.add, operator.add, operator.sub, lambda x, y: x * jnp.tanh(y), jnp.logaddexp),
    lambda x, y: x / (2 + y * y),
]


class _Drawing:
    def __init__(self, seed, tables, indices, numbers):
        self.draw, self.tables, self.numbers = random.Random(seed), tables, numbers
        self.b, self.h, self.q, self.k = indices

    def integer(self, depth):
        kind = self.draw.randrange(4) if depth else 0
        if kind == 0:
            return self.draw.choice(
                [self.b, self.h, self.q, self.q, self.k, self.k, self.q - self.k]
            )
        if kind == 1:
            return self.draw.choice(_BY_A_NUMBER)(
                self.integer(depth - 1), self.draw.choice(self.numbers)
            )
        if self.draw.random() < 0.15:
            return jnp.where(self.condition(depth - 1), self.integer(depth - 1), self.integer(0))
        if self.draw.random() < 0.1:
            return jnp.array([3, 3, 3, 90, 90, -5, 200], jnp.int32)[self.integer(depth - 1) // 40]
        return self.draw.choice(_ON_INTEGERS)(self.integer(depth - 1), self.integer(depth - 1))

    def condition(self, depth):
        if depth > 1 and self.draw.random() < 0.5:
            join = self.draw.choice(
                [operator.and_, operator.or_, operator.xor, lambda x, y: x & ~y]
            )
            return join(self.condition(depth - 1), self.condition(depth - 1))
        return self.draw.choice(_COMPARISONS)(self.integer(depth), self.integer(max(depth - 1, 0)))

    def entry(self):
        t, b, h, q, k = self.tables, self.b, self.h, self.q, self.k
        return self.draw.choice([
            lambda: t["of_head"][h],
            lambda: t["of_token"][b, h, q],
            lambda: t["of_token"][b, 0][k],
            lambda: t["short"][jnp.clip(k - q, -5, 5)],
            lambda: t["short"][self.integer(2) % 11],
            lambda: t["square"][h, self.integer(1) % 5, (q + k) % 6],
            lambda: jnp.take(t["short"], self.integer(1), mode="clip"),
            lambda: (q - k) / 200,
        ])()  # fmt: skip

    def real(self, depth, logit=None):
        """It depends on the logit, if that is given."""
        kind = self.draw.randrange(5) if depth else -1
        if kind == -1:
            return self.entry() if logit is None else logit
        inner = self.real(depth - 1, logit)
        if kind == 0:
            return self.draw.choice(_OF_ONE_FLOAT)(inner)
        if kind == 1:
            return jnp.where(self.condition(1), inner, self.real(depth - 1))
        other = self.real(self.draw.randrange(depth), logit if kind == 2 else None)
        return self.draw.choice(_OF_TWO_FLOATS)(inner, other)


def random_mask(seed):
    return lambda t, *indices: _Drawing(seed, t, indices, _SMALL + _HUGE).condition(3)


def random_functions(seed):
    def score(tables, logit, *indices):
        return _Drawing(seed, tables, indices, _SMALL).real(3, logit)

    return Functions(score, random_mask(seed) if seed % 3 == 0 else None, SHAPES)

"""A function as a graph. Equal graphs have equal digests, however they were made."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

# These primitives treat each element alone.
ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp clz
    convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul ne neg nextafter not
    one_minus_square or population_count pow rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor
    """.split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class Node:
    """`op` is the name of a JAX primitive, and `detail` its `Application`. Or it is one of ours:

    logit, batch, head, query, key  The function's arguments.
    diagonal                        The key's index less the query's, plus `detail`.
    literal, constant               The number or the array in `detail`.
    captured, term                  The array with the number `detail`.
    lookup                          `args[0][args[1]]`, with an index that is in range.
    """

    digest: bytes
    op: str = dataclasses.field(compare=False)
    args: tuple["Node", ...] = dataclasses.field(compare=False, repr=False)
    shape: tuple[int, ...] = dataclasses.field(compare=False)
    dtype: np.dtype = dataclasses.field(compare=False)
    detail: Any = dataclasses.field(compare=False, repr=False)
    needs: frozenset[str] = dataclasses.field(compare=False)  # It depends on these arguments.

    @property
    def params(self) -> dict[str, Any]:
        return self.detail.params

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.inexact)

    def with_args(self, args: Sequence["Node"]) -> "Node":
        if tuple(args) == self.args:
            return self
        return make(self.op, args, self.shape, self.dtype, self.detail)


@dataclasses.dataclass(frozen=True, eq=False)
class Application:
    primitive: Any
    params: dict[str, Any]
    result: int
    key: str  # This says all that the others do.

    def __repr__(self) -> str:
        return self.key

    def __call__(self, *args: Any) -> Any:
        results = self.primitive.bind(*args, **self.primitive.get_bind_params(self.params))
        return results[self.result] if self.primitive.multiple_results else results


def make(
    op: str,
    args: Sequence[Node],
    shape: Sequence[int],
    dtype: Any,
    detail: Any = None,
    needs: Iterable[str] = (),
) -> Node:
    said = detail.tobytes() if isinstance(detail, np.ndarray) else detail
    text = repr((op, [x.digest for x in args], tuple(shape), str(dtype), said))
    needs = frozenset(needs).union(*(x.needs for x in args))
    digest = hashlib.sha256(text.encode()).digest()
    return Node(digest, op, tuple(args), tuple(shape), dtype, detail, needs)


def literal(x: Any, dtype: Any = np.int32) -> Node:
    return make("literal", (), (), np.dtype(dtype), np.asarray(x).astype(dtype))


def lookup(table: Node, index: Node) -> Node:
    return make("lookup", (table, index), table.shape[1:], table.dtype)


LOGIT = make("logit", (), (), np.dtype(np.float32), needs=["logit"])
BATCH, HEAD, QUERY, KEY = INDICES = tuple(
    make(x, (), (), np.dtype(np.int32), needs=[x]) for x in ("batch", "head", "query", "key")
)
TOKENS = frozenset(["query", "key"])


def in_order(*roots: Node, stops_at: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Each node comes once, after its arguments."""
    done: dict[Node, None] = {}
    stack = [(x, False) for x in reversed(roots)]
    while stack:
        node, has_args = stack.pop()
        if node not in done and (has_args or stops_at(node)):
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((x, False) for x in reversed(node.args))]
    return list(done)


def substituted(root: Node, replacements: dict[Node, Node]) -> Node:
    new = dict(replacements)
    for node in in_order(root, stops_at=replacements.__contains__):
        if node not in new:
            new[node] = node.with_args([new[x] for x in node.args])
    return new[root]


def slopes_of(*roots: Node) -> dict[Node, tuple[int, int]]:
    """For each sum of indices, how many times it has the query's and the key's."""
    slopes = {QUERY: (1, 0), KEY: (0, 1)}
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
    for node in in_order(*roots):
        if node.op not in signs or node.shape or not node.needs & TOKENS or "logit" in node.needs:
            continue
        if all(x in slopes or not x.needs & TOKENS for x in node.args):
            terms = np.array([slopes.get(x, (0, 0)) for x in node.args])
            slopes[node] = tuple((np.array(signs[node.op]) @ terms).tolist())
    return slopes

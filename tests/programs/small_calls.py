"""Small ragged, padded, packed and paged calls with hostile indices, for compute-sanitizer."""

import faulthandler
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_fattn
from jax_fattn import _native
from tests.support.helpers import normal, with_gradients
from tests.support.routes import own_engine


@functools.partial(jax.jit, static_argnums=0)
def train(implementation, query, key, bounds, lengths):
    options = {"is_causal": True, "implementation": implementation}
    ragged = functools.partial(jax_fattn.ragged_attention, cu_seqlens_q=bounds, **options)
    lengths = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths[::-1]}
    padded = functools.partial(jax_fattn.attention, **lengths, **options)
    # The first row's ids come in runs, and the others' return.
    ids = np.arange(query.shape[1]) // 50 % np.array([[99], [3], [2]])
    packed = functools.partial(padded, segment_ids=ids)
    dense = [with_gradients(attend)(query, key, key) for attend in (padded, packed)]
    return with_gradients(ragged)(query[0], key[0], key[0]), dense


@jax.jit
def with_functions(query, key, lengths):
    """Every kind of term, with outlying indices, and tiles that hang over the rows' ends."""
    tables = [jnp.asarray(x) for x in normal((8, 9), (3, query.shape[1]), dtype=np.float32)]

    def attend(query, key, table, gate):
        def score(s, b, h, q, k):
            return (
                s * table[h, 0] + table[h, k - q] + table[q % 99, k * 77] + gate[b, q] - gate[b, k]
            )

        options = {"score_mod": score, "mask_mod": lambda b, h, q, k: gate[b, k] < gate[b, q]}
        options |= {"key_value_seq_lengths": lengths, "causal_alignment": "bottom_right"}
        return jax_fattn.attention(query, key, key, **options, implementation=own_engine())

    def add(query, key, table, gate):
        score = lambda s, b, h, q, k: s + table[h, k - q] + gate[b, q] - gate[b, k]  # noqa: E731
        return jax_fattn.attention(query, key, key, score_mod=score, implementation=own_engine())

    return [with_gradients(f)(query, key, *tables) for f in (attend, add)], attend(
        query[:, :2], key, *tables
    )


def paged(engine, lengths):
    query, pool = normal((3, 5, 4, 64), (7, 16, 2, 64))
    table = np.int32([[-1, 99], [6, 7], [2**31 - 1, 0]])
    for tokens in (1, 5):
        attend = jax.jit(functools.partial(jax_fattn.paged_attention, implementation=engine))
        attend(query[:, :tokens], pool, pool, table, lengths).block_until_ready()


@jax.jit
def served(query, key, bounds, lengths):
    """Sequences with many queries and with few, which are split, in each kind of pool."""
    table = np.random.default_rng(0).integers(-2, 5, (5, 3)) * np.array([1, 1, 2**28])
    lengths, narrow = jnp.concatenate([lengths[::-1], lengths[1:]]), key.astype(jnp.float8_e4m3fn)
    attend = functools.partial(jax_fattn.paged_attention, implementation=own_engine())
    flat = {"cu_seqlens_q": bounds, "sinks": np.ones(8), "return_residual": True}
    drafts = np.tri(7, dtype=bool)
    wide_query, wide = (jnp.tile(x, (1, 1, 1, 9))[..., :576] for x in (query[:, :3], key))
    return [
        attend(query[0, :90], key, key, table, lengths, **flat, new_token_mask=drafts),
        attend(query[0, :90], narrow, narrow, table, lengths, **flat, reproducible=True),
        attend(query[:, :2], narrow, narrow, table[:3], lengths[:3]),
        attend(wide_query, wide, None, table[:3], lengths[:3], value_head_size=512),
    ]


@jax.jit
def wide_heads(query, key, lengths):
    """Other tilings and divisions for each size, with every option of our kernels."""
    ids = np.arange(query.shape[1]) // 50 % np.array([[99], [3], [2]])
    options = {"sinks": np.ones(8), "return_max_logits": True, "local_window_size": (-3, 150)}

    def train(**more):
        attend = functools.partial(
            jax_fattn.attention, implementation=own_engine(), **options, **more
        )
        return with_gradients(lambda *arrays: attend(*arrays)[0])

    wide = [jnp.concatenate([x, x[..., :56]], -1) for x in (query, key)]
    return [
        train(key_value_seq_lengths=lengths, reproducible=True)(*wide, key),
        train(segment_ids=ids, logits_soft_cap=9.0)(*wide, wide[1]),
    ]


@jax.jit
def masked(query, key, lengths):
    """Many jobs for each block, a traced window, every form at once, and a job that is split."""
    index, rng = np.arange(query.shape[1]), np.random.default_rng(0)
    attend = functools.partial(jax_fattn.attention, implementation=own_engine())
    options = {
        "mask": rng.random((8, 333, 333)) < 0.9,
        "key_ranges": [(-5, lengths[:, None]), (index - 99, 2**31 - 1)],
        "block_mask": rng.random((3, 1, 7, 9)) < 0.8,
        "block_size": (50, 40),
        "segment_ids": index // 200,
        "kv_segment_ids": index // 150,
        "query_seq_lengths": lengths,
        "reproducible": True,
    }
    long = jnp.tile(key[:1], (1, 5, 1, 1))
    ends = np.where(np.arange(1665) == 3, 9999, 70)
    many = jnp.tile(key[:1, :65], (20, 1, 60, 1))
    return [
        attend(many, many, many, mask=options["mask"][0, :65, :65]),
        with_gradients(functools.partial(attend, local_window_size=(lengths[1], lengths[0])))(
            query, key, key
        ),
        with_gradients(functools.partial(attend, **options))(query, key, key),
        with_gradients(functools.partial(attend, key_ranges=[(0, ends)]))(long, long, long),
    ]


@jax.jit
def with_terms(query, key, lengths):
    """Each way to a bias's gradient, and the portable kernels under every option."""
    rng = np.random.default_rng(0)
    options = {"query_seq_lengths": lengths, "is_causal": True, "alibi_slopes": np.ones(8) / 9}
    train = with_gradients(
        functools.partial(
            jax_fattn.attention,
            implementation=own_engine(),
            **options,
            mask=rng.random((3, 1, 1, 333)) < 0.9,
        )
    )
    shared, own = normal((1, 8, 333, 333), (3, 8, 333, 333))
    options |= {
        "dropout_rate": 0.1,
        "dropout_rng": np.uint32([0, 1]),
        "segment_ids": np.arange(333) // 99,
    }
    wide = with_gradients(
        functools.partial(jax_fattn.attention, **options, mask=rng.random((333, 333)) < 0.9)
    )
    return [
        train(query, key, key, shared),
        train(query, key, key, own),
        wide(*(x.astype(jnp.float32) for x in (query, key, key)), shared),
    ]


def main(engine, size):
    engine = own_engine() if engine == "own" else engine
    bounds, lengths = np.int32([0, 70, 70, 3, 71, 9999]), np.int32([-4, 130, 9999])
    query, key = normal((3, 333, 8, size), (3, 333, 1, size))
    jax.block_until_ready(train(engine, query, key, bounds, lengths))
    paged(engine, lengths)
    if engine == own_engine():
        jax.block_until_ready(served(query, key, bounds, lengths))
        jax.block_until_ready(wide_heads(query, key, lengths))
        jax.block_until_ready(masked(query, key, lengths))
        jax.block_until_ready(with_terms(query, key, lengths))
        jax.block_until_ready(with_functions(query, key, lengths))
        # Each block takes several items in turn.
        (many,) = normal((4, 400, 36, size))
        jax_fattn.attention(
            many, many, many, is_causal=True, implementation=engine
        ).block_until_ready()
    print(f"{jax_fattn.plan_cache_info().hits} plans, own calls {_native.count_launches()}")


if __name__ == "__main__":
    faulthandler.dump_traceback_later(400, exit=True)  # A hang must not keep the GPU busy.
    main(sys.argv[1], int(sys.argv[2]))

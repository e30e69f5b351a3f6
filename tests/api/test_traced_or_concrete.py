"""Every argument that may be traced takes the same values concrete, and gives the same result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fattn
from tests.support.helpers import assert_close, normal

QUERY, KEY = normal((3, 8, 2, 16), (3, 8, 2, 16))
ROWS, TOKENS = np.int32([1, 3, 5]), np.arange(8, dtype=np.int32)
BY_ROW = ROWS.reshape(3, 1, 1, 1)
FP8 = KEY.astype(jnp.float8_e4m3fn)
RAGGED = {"query": QUERY[0], "key": KEY[0], "value": KEY[0], "cu_seqlens_q": [0, 3, 8]}
PAGED = {"query": QUERY[:, :2], "key_pages": KEY, "value_pages": KEY}
PAGED |= {"page_table": np.int32([[0], [2], [1]]), "key_value_seq_lengths": [8, 5, 7]}
ENTRIES = {
    "attention": (jax_fattn.attention, {"query": QUERY, "key": KEY, "value": KEY}),
    "FP8 cache": (jax_fattn.attention, {"query": QUERY, "key": FP8, "value": FP8}),
    "ragged": (jax_fattn.ragged_attention, RAGGED),
    "paged": (jax_fattn.paged_attention, PAGED),
}
WINDOWS = [
    np.int32(2),
    np.int32([2, 1]),
    (np.int32([2]), 0),
    (BY_ROW, 0),
    (BY_ROW.tolist(), None),
    (None, BY_ROW.astype(np.uint8)),
]
CASES = [
    *((entry, {"local_window_size": x}) for entry in ("attention", "paged") for x in WINDOWS),
    ("attention", {"local_window_size": (TOKENS[:, None] // 2, 1)}),
    ("attention", {"local_window_size": (np.int32([1, 4]).reshape(2, 1, 1), 0)}),
    *((entry, {"scale": x}) for entry in ENTRIES for x in (np.int32(-1), np.float16(0.25), 0.0)),
    ("attention", {"bias": np.int32(3), "mask": np.True_}),
    ("attention", {"bias": TOKENS.tolist(), "mask": (TOKENS % 2 == 0).tolist()}),
    ("attention", {"query_seq_lengths": np.uint8(5), "key_value_seq_lengths": [-1, 4, 99]}),
    ("attention", {"segment_ids": TOKENS // 3 - 1, "kv_segment_ids": np.int8(TOKENS // 4)}),
    ("attention", {"key_ranges": [(-3, ROWS[:, None]), (TOKENS, np.uint32(2**31))]}),
    ("attention", {"block_mask": np.True_, "sinks": [1, 2], "alibi_slopes": [[1, 0]]}),
    ("FP8 cache", {"descale": (2, np.float16([0.5, 2]), np.ones((1, 1)))}),
    ("FP8 cache", {"descale": np.int32([1, 2, 3])}),
    ("ragged", {"cu_seqlens_q": np.uint8([0, 0, 6]), "cu_seqlens_kv": [0, 4, 8]}),
    ("paged", {"query_seq_lengths": 1, "new_token_mask": np.eye(2, dtype=bool)}),
]


@pytest.mark.parametrize(("entry", "values"), CASES, ids=lambda x: " ".join(str(x).split())[:70])
def test_the_same_result(entry, values):
    function, fixed = ENTRIES[entry]
    traced = jax.jit(lambda values: function(**fixed | values))(values)
    assert_close(function(**fixed | values), traced)
    assert_close(jax.jit(lambda: function(**fixed | values))(), traced)


def test_a_window_for_each_row_is_that_rows_own():
    out = jax_fattn.attention(QUERY, KEY, KEY, local_window_size=(jnp.asarray(BY_ROW), 0))
    for row, left in enumerate(ROWS):
        alone = jax_fattn.attention(QUERY[row], KEY[row], KEY[row], local_window_size=(left, 0))
        assert_close(out[row], alone)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_a_bare_array_of_two_rows_is_not_taken_for_a_pair(wrap):
    def attend(window):
        return jax_fattn.attention(QUERY[:2], KEY[:2], KEY[:2], local_window_size=window)

    with pytest.raises(ValueError, match=r"local_window_size must be .* a pair \(left, right\)"):
        wrap(attend)(BY_ROW[:2])


def test_a_flag_may_be_a_concrete_array_under_jit():
    is_causal = jnp.array(True)
    out = jax.jit(lambda x: jax_fattn.attention(x, KEY, KEY, is_causal=is_causal))(QUERY)
    assert_close(out, jax_fattn.attention(QUERY, KEY, KEY, is_causal=True))

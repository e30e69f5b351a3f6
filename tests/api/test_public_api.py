"""Programs written against a release keep working. A line here may gain a keyword, and no more."""

import inspect

import jax_fattn
import jax_fattn.flax
from tests.support.helpers import run_python

SIGNATURES = {
    "attention": "query, key, value, bias=None, mask=None, *, scale=None, is_causal=False, "
    "query_seq_lengths=None, key_value_seq_lengths=None, local_window_size=None, "
    "implementation=None, return_residual=False, causal_alignment='top_left', segment_ids=None, "
    "max_segments=None, logits_soft_cap=None, sinks=None, dropout_rate=0.0, dropout_rng=None, "
    "reproducible=False, descale=None, return_max_logits=False, key_ranges=None, "
    "block_mask=None, block_size=128, kv_segment_ids=None, alibi_slopes=None, "
    "score_mod=None, mask_mod=None, value_head_size=None, "
    "key_indices=None, key_block_size=1, return_key_weights=False, quantization=None",
    "mask_tiles": "*args, **kwargs",
    "ragged_attention": "query, key, value, cu_seqlens_q, cu_seqlens_kv=None, *, scale=None, "
    "is_causal=False, local_window_size=None, causal_alignment='top_left', logits_soft_cap=None, "
    "sinks=None, dropout_rate=0.0, dropout_rng=None, reproducible=False, implementation=None, "
    "return_residual=False, return_max_logits=False, alibi_slopes=None, "
    "score_mod=None, mask_mod=None, value_head_size=None",
    "paged_attention": "query, key_pages, value_pages, page_table, key_value_seq_lengths, *, "
    "is_causal=True, query_seq_lengths=None, scale=None, local_window_size=None, "
    "logits_soft_cap=None, sinks=None, implementation=None, return_residual=False, "
    "cu_seqlens_q=None, descale=None, value_head_size=None, new_token_mask=None, "
    "reproducible=False, alibi_slopes=None, "
    "score_mod=None, mask_mod=None, key_indices=None, key_block_size=1, return_key_weights=False",
    "context_parallel_attention": "query, key, value, *, axis_name, strategy='ring', scale=None, "
    "is_causal=False, local_window_size=None, logits_soft_cap=None, implementation=None, "
    "segment_ids=None, sinks=None, dropout_rate=0.0, dropout_rng=None, "
    "score_mod=None, mask_mod=None, quantization=None",
    "override": "*, compute_dtype=None, axis_name=None, strategy='ring', **attention_options",
    "merge": "*parts",
    "explain": "*args, device=None, bias_gradient=True, **kwargs",
    "explain_calls": "function, /, *args, device=None, **kwargs",
    "plan_cache_info": "",
    "clear_plan_cache": "",
    "export_checks": "",
}


def parameters(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def test_names():
    others = [
        "CHECKPOINT_NAME",
        "Explanation",
        "FallbackWarning",
        "MaskTiles",
        "UnsupportedError",
        "__version__",
    ]
    assert sorted(jax_fattn.__all__) == sorted([*SIGNATURES, *others])
    assert {name for name in vars(jax_fattn) if not name.startswith("_")} - {"flax"} <= set(
        jax_fattn.__all__
    )
    assert jax_fattn.flax.__all__ == ["attention_fn", "linen", "make_attention_fn", "nnx"]
    assert jax_fattn.plan_cache_info()._fields == ("hits", "misses", "maxsize", "currsize")
    assert jax_fattn.CHECKPOINT_NAME == "jax_fattn_attention"


def test_signatures():
    assert {name: parameters(getattr(jax_fattn, name)) for name in SIGNATURES} == SIGNATURES
    assert (
        parameters(jax_fattn.flax.make_attention_fn)
        == "*, compute_dtype=None, axis_name=None, strategy='ring', **attention_options"
    )


def test_importing_starts_no_backend_and_loads_no_cuda_library():
    program = """
import jax, jax_fattn
assert not any(name in open("/proc/self/maps").read() for name in ("libcuda.so", "libcudnn"))
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
print(len(jax.devices("cpu")))
"""
    assert run_python("-c", program, JAX_PLATFORMS="cpu").strip() == "3"

"""Each PyTorch library's best way to compute a workload. `peers` says which workloads it can.

A function here does what a model would do once for all its layers, and returns the call to time.
That takes the trained tensors, with the bias as `[N, T, S]`, and gives `[B, T, N, Dv]`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from benchmarks.harness.workloads import Workload

Tensors = dict[str, Tensor]
Attend = Callable[[Tensors], Tensor]
MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_ARRAYS = ("query", "key", "value")
_BLOCK = 128


def flash_attention_4(w: Workload, x: Tensors) -> Attend:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    options: dict[str, Any] = {
        "causal": w.causal or w.layout == "cache",
        "window_size": w.window or (None, None),
        "softcap": w.soft_cap or 0.0,
        "deterministic": w.reproducible,
    }
    if w.score:
        from benchmarks.peers import fa4_scores

        options |= fa4_scores.options_for(w.score, x["table"])
    if w.mask:
        options |= _block_sparsity(w, x)
    elif w.layout == "packed":
        options["cu_seqlens_q"] = options["cu_seqlens_k"] = x["bounds"]
        options["max_seqlen_q"] = options["max_seqlen_k"] = int(w.lengths().max())
    elif w.layout != "full":
        options["seqused_q"], options["seqused_k"] = x.get("query_lengths"), x["lengths"]
        options["page_table"] = x.get("page_table")
        if w.is_flat:
            options["cu_seqlens_q"], options["max_seqlen_q"] = x["bounds"], w.queries
    function = flash_attn_func if w.layout == "full" else flash_attn_varlen_func

    def attend(trained: Tensors) -> Tensor:
        arrays = [trained[name].bfloat16() if w.is_fp8 else trained[name] for name in _ARRAYS]
        if w.layout == "packed":
            arrays = [array.flatten(0, 1) for array in arrays]
        out, _ = function(*arrays, learnable_sink=trained.get("sinks"), **options)
        return out if w.is_flat else out.view(w.batch, w.queries, w.heads[0], w.sizes[1])

    return attend


def jvp_flash_attention(w: Workload, x: Tensors) -> Callable[[Tensors], Tensors]:
    """It gives the output and its tangent, and gets its arrays with the heads first."""
    from jvp_flash_attention.jvp_attention import JVPAttn
    from torch.autograd import forward_ad

    pairs = [[x[n].transpose(1, 2).contiguous() for n in (name, f"t{name}")] for name in _ARRAYS]

    def attend(_: Tensors) -> Tensors:
        with forward_ad.dual_level():
            duals = (forward_ad.make_dual(*pair) for pair in pairs)
            out, tout = forward_ad.unpack_dual(
                JVPAttn.fwd_dual(*duals, causal=w.causal, warp_specialize=False)
            )
        return {"out": out.transpose(1, 2), "tout": tout.transpose(1, 2)}

    return attend


def _block_sparsity(w: Workload, x: Tensors) -> dict[str, Any]:
    """FlashAttention-4 takes FlexAttention's lists, and compiles the rule for partial blocks."""
    import cutlass
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch
    from flash_attn.cute.utils import scalar_to_ssa

    given_rule = mask_rule(w, x)
    assert w.mask is not None and given_rule is not None
    device, rule, tables = x["query"].device, w.mask.rule, w.mask.tables(w.mask_shape)
    blocks = block_mask(w, given_rule, device)

    def lists(side: str) -> Any:
        names = (f"{kind}{side}_{y}" for kind in ("", "full_") for y in ("num_blocks", "indices"))
        tensors = (getattr(blocks, name).contiguous() for name in names)
        return BlockSparseTensorsTorch(*tensors, block_size=(_BLOCK, _BLOCK))

    options = {"block_sparse_tensors": lists("kv"), "block_sparse_tensors_bwd": lists("q")}
    if not blocks.kv_num_blocks.any():
        return options

    class Table:
        """The rule's indices are vectors of one entry."""

        def __init__(self, tensor: Any) -> None:
            self.tensor = tensor

        def __getitem__(self, at: Any) -> Any:
            indices = at if isinstance(at, tuple) else (at,)
            scalars = tuple(index if isinstance(index, int) else index[0] for index in indices)
            return scalar_to_ssa(self.tensor[scalars], cutlass.Int32)

    names = tuple(tables)

    def mask_mod(b: Any, h: Any, q: Any, k: Any, _: Any, tensors: Any) -> Any:
        return rule({name: Table(tensors[i]) for i, name in enumerate(names)}, b, h, q, k)

    tensors = [torch.tensor(table, device=device).int() for table in tables.values()]
    return options | {"mask_mod": mask_mod, "aux_tensors": tensors or None}


def flash_attention_3(w: Workload, x: Tensors) -> Attend:
    import fa3_fwd_interface as fa3

    options = {"causal": w.causal or w.is_bottom_right, "softcap": w.soft_cap or 0.0}
    longest = int(w.lengths().max())

    def attend(trained: Tensors) -> Tensor:
        arrays = [trained[name] for name in _ARRAYS]
        if w.layout == "full":
            return fa3.flash_attn_func(*arrays, **options)
        if w.layout == "cache":
            return fa3.flash_attn_with_kvcache(*arrays, cache_seqlens=x["lengths"], **options)
        if w.layout == "padded":
            extents = None, None, longest, longest, x["lengths"], x["lengths"]
            return fa3.flash_attn_varlen_func(*arrays, *extents, **options)
        flat = (array.flatten(0, 1) for array in arrays)
        out = fa3.flash_attn_varlen_func(
            *flat, x["bounds"], x["bounds"], longest, longest, **options
        )
        return out.unflatten(0, (w.batch, w.queries))

    return attend


def flash_attention_2(w: Workload, x: Tensors) -> Attend:
    """PyTorch's own copy. It uses mma.sync on every GPU, and wants one head size."""
    longest = int(w.lengths().max())
    left, right = w.window or (None, None)

    def attend(trained: Tensors) -> Tensor:
        query, key, value = (trained[name] for name in _ARRAYS)
        if padding := w.sizes[0] - w.sizes[1]:
            value = torch.nn.functional.pad(value, (0, padding))
        is_packed = w.layout == "packed"
        out, *_ = torch.ops.aten._flash_attention_forward(
            *(array.flatten(0, 1) if is_packed else array for array in (query, key, value)),
            *[x["bounds"] if is_packed else None] * 2,
            *(longest, longest, w.dropout, w.causal, False),
            window_size_left=left,
            window_size_right=right,
        )
        return out.view(query.shape)[..., : w.sizes[1]]

    return attend


def scaled_dot_product(w: Workload, x: Tensors) -> Attend:
    backends = [
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
    ]
    if not x["query"].is_cuda:  # On a GPU the unfused path would take tens of gigabytes.
        backends.append(SDPBackend.MATH)
    # Its one kernel for heads above 256 takes no groups.
    repeats = w.heads[0] // w.heads[1] if max(w.sizes) > 256 else 1

    def attend(trained: Tensors) -> Tensor:
        query, key, value = (trained[name].transpose(1, 2) for name in _ARRAYS)
        if repeats > 1:
            key, value = (x.repeat_interleave(repeats, 1) for x in (key, value))
        mask = trained["bias"].unsqueeze(0) if w.bias else x.get("mask")
        if w.bias and w.mask:
            mask = torch.where(x["mask"], mask, -torch.inf)
        with sdpa_kernel(backends):
            return torch.nn.functional.scaled_dot_product_attention(
                query,
                key,
                value,
                attn_mask=mask,
                dropout_p=w.dropout,
                is_causal=w.causal,
                enable_gqa=query.shape[1] != key.shape[1],
            ).transpose(1, 2)

    return attend


def ffpa(w: Workload, x: Tensors) -> Attend:
    """It is given boundaries even for full rows, since it then reads the arrays in place."""
    from ffpa_attn import ffpa_attn_varlen_func

    lengths = torch.tensor([0, *w.lengths()], device=x["query"].device)
    bounds, longest = lengths.cumsum(0).int(), int(w.lengths().max())

    def attend(trained: Tensors) -> Tensor:
        flat = (trained[name].flatten(0, 1) for name in _ARRAYS)
        out = ffpa_attn_varlen_func(
            *flat, bounds, bounds, longest, longest, causal=w.causal, enable_gqa=True
        )
        return out.unflatten(0, (w.batch, w.queries))

    return attend


def cudnn_frontend(w: Workload, x: Tensors) -> Attend:
    """At head size 512, the frontend runs an open kernel of its own."""
    from cudnn.sdpa.fwd.torch_op import sdpa

    def attend(trained: Tensors) -> Tensor:
        arrays = (trained[name].transpose(1, 2) for name in _ARRAYS)
        return sdpa(*arrays, is_causal=w.causal).transpose(1, 2)

    return attend


class _InTurn:
    """Each lookup reads the next of some equal tables."""

    def __init__(self, tables: list[Tensor]) -> None:
        self._tables, self._count = tables, 0

    def __getitem__(self, index: Any) -> Tensor:
        self._count += 1
        return self._tables[self._count - 1][index]


def flex(w: Workload, x: Tensors) -> Attend:
    rule = mask_rule(w, x)
    blocks = block_mask(w, rule, x["query"].device) if rule else None
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)
    torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default.
    cap = w.soft_cap
    tiles: Any = None  # In these two cases, its default tiles do not fit shared memory.
    if w.score and w.sizes[0] == 64:
        tiles = {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 64, "fwd_num_stages": 2}
    elif max(w.sizes) > 256:
        tiles = {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 32, "fwd_num_stages": 2, "bwd_num_stages": 1}
        tiles |= {f"bwd_BLOCK_{x}": 32 for x in ("M1", "N1", "M2", "N2")} | {"num_warps": 8}

    def attend(trained: Tensors) -> Tensor:
        bias = trained.get("bias")
        # It cannot differentiate a table that is indexed twice.
        tables = [trained["table"].clone() for _ in range(2)] if w.score else []

        def modify(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
            score = cap * torch.tanh(score / cap) if cap else score
            if w.score:
                return w.score.rule(torch, _InTurn(tables), score, b, h, q, k)
            return score if bias is None else score + bias[h, q, k]

        query, key, value = (trained[name].transpose(1, 2) for name in _ARRAYS)
        out: Any = compiled(
            query,
            key,
            value,
            score_mod=modify if cap or w.bias or w.score else None,
            kernel_options=tiles,
            block_mask=blocks,
            enable_gqa=w.heads[0] != w.heads[1],
        )
        return out.transpose(1, 2)

    return attend


def mask_rule(w: Workload, x: Tensors) -> MaskRule | None:
    if w.mask:
        device, rule = x["query"].device, w.mask.rule
        tables = {n: torch.tensor(t, device=device) for n, t in w.mask.tables(w.mask_shape).items()}
        return lambda b, h, q, k: rule(tables, b, h, q, k)
    rules: list[MaskRule] = []
    if w.causal:
        rules.append(lambda b, h, q, k: k <= q)
    if w.window:
        left, right = w.window
        rules.append(lambda b, h, q, k: (k >= q - left) & (k <= q + right))
    if w.layout == "packed":
        ids = x["ids"]
        rules.append(lambda b, h, q, k: ids[b, q] == ids[b, k])
    if w.layout == "padded":
        lengths = x["lengths"]
        rules.append(lambda b, h, q, k: (q < lengths[b]) & (k < lengths[b]))
    return flex_attention.and_masks(*rules) if rules else None


def block_mask(w: Workload, rule: MaskRule, device: torch.device) -> flex_attention.BlockMask:
    """What `create_block_mask` gives, without either its gigabytes or a compilation."""
    rows, heads, tokens = (torch.arange(size, device=device) for size in w.mask_shape)
    counts = []
    for queries in tokens.split(_BLOCK):
        strip = rule(rows.view(-1, 1, 1, 1), heads.view(-1, 1, 1), queries.view(-1, 1), tokens)
        strip = strip[(None,) * (4 - strip.ndim)].expand(-1, -1, len(queries), w.tokens)
        per_key = torch.nn.functional.pad(strip.sum(2), (0, -w.tokens % _BLOCK))
        counts.append(per_key.unflatten(2, (-1, _BLOCK)).sum(3))
    visible = torch.stack(counts, 2)

    def listed(is_kept: Tensor) -> tuple[Tensor, Tensor]:
        order = is_kept.int().argsort(dim=3, descending=True, stable=True)
        return is_kept.sum(3).int(), order.int()

    is_full = visible == _BLOCK**2
    return flex_attention.BlockMask.from_kv_blocks(
        *listed((visible > 0) & ~is_full),
        *listed(is_full),
        BLOCK_SIZE=_BLOCK,
        mask_mod=rule,
        seq_lengths=(w.tokens, w.tokens),
    )

"""PyTorch's peers for lists of keys. Each function is as in `torch_calls`, for a batch of one."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.workloads import Workload
from benchmarks.peers.torch_calls import Attend, Tensors


def flash_mla(w: Workload, x: Tensors) -> Attend:
    from flash_mla import flash_mla_sparse_fwd

    def attend(trained: Tensors) -> Tensor:
        arrays = trained["query"][0], trained["key"][0], x["key_indices"][0]
        # Only its older kernels run on a Hopper.
        options = {"use_legacy": True, "return_log2_lse": False}
        return flash_mla_sparse_fwd(*arrays, w.sizes[0] ** -0.5, **options)[0][None]

    return attend


def cudnn_latent(w: Workload, x: Tensors) -> Attend:
    from cudnn import deepseek_sparse_attention as dsa

    indices = x["key_indices"][0, :, 0].contiguous()
    sinks = torch.full(w.heads[:1], -1e4, device=indices.device)  # Its backward needs some.

    class Latent(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, query: Tensor, key: Tensor) -> Tensor:
            results = dsa.sparse_attention_forward_wrapper(query, key, indices, attn_sink=sinks)
            context.save_for_backward(query, key, results["out"], results["lse"])
            return results["out"]

        @staticmethod
        def backward(context: Any, dout: Tensor) -> tuple[Tensor, Tensor]:
            query, key, out, lse = context.saved_tensors
            results = dsa.sparse_attention_backward_wrapper(
                query, key, out, dout, lse, sinks, indices, deterministic=w.reproducible
            )
            return results["dq"], results["dkv"]

    def attend(trained: Tensors) -> Tensor:
        query, key = trained["query"].flatten(0, 1), trained["key"].flatten(0, 2)
        return Latent.apply(query, key).unsqueeze(0)

    return attend


def native_sparse(w: Workload, x: Tensors) -> Attend:
    from fla.ops.nsa.parallel import parallel_nsa

    assert w.lists is not None
    options = {"block_counts": w.lists.count, "block_size": w.lists.size}

    def attend(trained: Tensors) -> Tensor:
        arrays = (trained[name] for name in ("query", "key", "value"))
        return parallel_nsa(*arrays, block_indices=x["key_indices"], **options)

    return attend

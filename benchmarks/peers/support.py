"""The peers, and which workloads each can compute. Asking imports none of them."""

import dataclasses
import functools
import importlib.util
from collections.abc import Collection

import jax.numpy as jnp

from benchmarks.harness.workloads import Workload
from benchmarks.peers import contenders


@dataclasses.dataclass(frozen=True)
class Peer:
    modules: tuple[str, ...]
    attend: contenders.Contender | str  # A JAX function, or the name of one for PyTorch.
    features: Collection[str]
    head_sizes: Collection[int] = range(8, 257)
    only_for: Collection[str] = ()  # It stays out of a workload with none of these features.
    trains: bool = True

    def refusal(self, w: Workload, training: bool) -> str | None:
        if training and not self.trains:
            return "it has no backward"
        needed = _features(w)
        if lacking := [feature for feature in needed if feature not in self.features]:
            return f"it has no {lacking[0]}"
        if lacking_sizes := [size for size in w.sizes if size not in self.head_sizes]:
            return f"it has no head size {lacking_sizes[0]}"
        if self.only_for and not set(self.only_for) & set(needed):
            return f"it is run only with a {' or a '.join(self.only_for)}"
        for module in self.modules:
            if not importlib.util.find_spec(package := module.partition(".")[0]):
                return f"{package} is not installed"
        return None


def _features(w: Workload) -> list[str]:
    features = {
        "pages": w.page_size,
        "shared pool": w.shares_pool,
        "cache": w.layout == "cache",
        "bottom-right alignment": w.is_bottom_right,
        "padding": w.layout == "padded",
        "packing": w.layout == "packed",
        "window": w.window,
        "soft cap": w.soft_cap,
        "bias": w.bias,
        "mask": w.mask,
        "mask function": w.is_mask_mod,
        "score function": w.score,
        "lists of keys": w.lists and w.lists.size == 1,
        "lists of blocks": w.lists and w.lists.size > 1,
        "key weights": w.lists and w.lists.weights,
        "sinks": w.sinks,
        "dropout": w.dropout,
        "reproducible backward": w.reproducible,
        "float32": w.dtype == jnp.float32,
    }
    return [feature for feature, is_needed in features.items() if is_needed]


_ANY_SIZE = range(8, 577)
_GENERAL = {"padding", "packing", "window", "bias", "mask", "float32"}
_FUNCTIONS = {"mask function", "score function"}
_FLASH = {"pages", "cache", "bottom-right alignment", "packing", "window"}
_LATENT = {"shared pool", "lists of keys"}
_FA3 = Peer(("flash_attn3_jax",), contenders.flash_attention_3, _FLASH, head_sizes=[128])
_FLEX = Peer(
    ("torch.nn.attention.flex_attention",),
    "flex",
    {*_GENERAL, "soft cap", *_FUNCTIONS},
    _ANY_SIZE,
)

PEERS = {
    "jax.nn": Peer(("jax",), contenders.jax_nn, {*_GENERAL, "cache"}, _ANY_SIZE),
    "FA3": _FA3,
    "FA3-split": dataclasses.replace(
        _FA3, attend=functools.partial(contenders.flash_attention_3, splits=16), only_for=["cache"]
    ),
    "FA3-torch": Peer(
        ("torch", "fa3_fwd_interface"),
        "flash_attention_3",
        {"cache", "bottom-right alignment", "packing", "padding", "soft cap"},
        trains=False,
    ),
    "tokamax": Peer(
        ("tokamax",), contenders.tokamax_kernels, {*_GENERAL, "cache", "soft cap"}, _ANY_SIZE
    ),
    "FA4": Peer(
        ("torch", "flash_attn.cute"),
        "flash_attention_4",
        {*_FLASH, "padding", "soft cap", "sinks", "reproducible backward", "mask", *_FUNCTIONS},
    ),
    # It is the slowest to compile, so by default it runs only on masks, biases and functions.
    "Flex": dataclasses.replace(_FLEX, only_for=["mask", "bias", "score function"]),
    "Flex-all": _FLEX,
    # It is the peer of the portable engine.
    "FA2": Peer(("torch",), "flash_attention_2", {"packing", "window", "dropout"}),
    "torch": Peer(
        ("torch",), "scaled_dot_product", {"bias", "mask", "dropout", "float32"}, _ANY_SIZE
    ),
    "FFPA": Peer(("torch", "ffpa_attn"), "ffpa", {"packing"}, range(320, 577, 64)),
    "cuDNN-open": Peer(
        ("torch", "cudnn.sdpa.fwd.torch_op"), "cudnn_frontend", (), [512], trains=False
    ),
    "FlashMLA": Peer(
        ("torch", "flash_mla"),
        "torch_lists.flash_mla",
        _LATENT,
        _ANY_SIZE,
        ["lists of keys"],
        trains=False,
    ),
    "cuDNN-DSA": Peer(
        ("torch", "cudnn.deepseek_sparse_attention"),
        "torch_lists.cudnn_latent",
        {*_LATENT, "reproducible backward"},
        _ANY_SIZE,
        only_for=["lists of keys"],
    ),
    "fla": Peer(
        ("torch", "fla.ops.nsa.parallel"),
        "torch_lists.native_sparse",
        {"lists of blocks"},
        only_for=["lists of blocks"],
    ),
}
DEFAULT_PEERS = [name for name in PEERS if name not in ("Flex-all", "FA2")]

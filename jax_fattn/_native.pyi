from collections.abc import Sequence
from typing import Any

class Variant: ...

_Kinds = tuple[str, bool, bool, bool, bool, bool]

class PortableKernel:
    is_for_hopper: bool
    keeps_remainders: bool
    def __init__(
        self,
        which: int,
        dtype: str,
        head_size: int,
        value_size: int,
        is_exact: bool,
        has_cap: bool,
        has_mask: bool,
        terms: _Kinds,
        tiling: tuple[int, ...],
        /,
    ) -> None: ...
    def shared_bytes(self) -> int: ...
    def variant(self, architecture: int, /) -> Variant: ...

def handlers() -> dict[str, dict[str, object]]: ...
def state_type() -> Any: ...
def build_digest() -> str: ...
def ffi_version() -> tuple[int, int]: ...
def cudnn_version() -> int: ...
def cudnn_cuda_version() -> int: ...
def hopper_calls() -> tuple[int, int]: ...
def hopper_serving_calls() -> int: ...
def hopper_serving_bytes(sequences: int, partials: int, value_size: int, /) -> int: ...
def hopper_fixed_partials(q_len: int, kv_len: int, /) -> int: ...
def hopper_forward_row_bytes(sequences: int, has_ids: bool, /) -> int: ...
def hopper_masked_row_bytes(
    q_len: int,
    kv_heads: int,
    group: int,
    differs_within_group: bool,
    value_size: int,
    tilings: Sequence[tuple[int, ...]],
    partials: int,
    /,
) -> int: ...
def hopper_backward_bytes(
    rows: int,
    q_len: int,
    kv_len: int,
    kv_heads: int,
    group: int,
    head_size: int,
    value_size: int,
    spans: int,
    has_lengths: bool,
    has_ids: bool,
    has_mask: bool,
    is_ordered: bool,
    has_dropout: bool,
    /,
) -> int | None: ...
def hopper_key_tile(head_size: int, value_size: int, /) -> int: ...
def driver_version() -> int: ...
def nvrtc_version() -> int: ...
def nvrtc_architectures() -> list[int]: ...
def hopper_backward_variant(
    is_half: bool,
    head_size: int,
    value_size: int,
    has_mask: bool,
    has_cap: bool,
    is_ordered: bool,
    terms: _Kinds,
    stores_dbias: bool,
    /,
) -> Variant: ...
def hopper_prepare_variant() -> Variant: ...
def hopper_jobs_variant() -> Variant: ...
def hopper_forward_variant(
    is_half: bool,
    head_size: int,
    value_size: int,
    has_cap: bool,
    has_ids: bool,
    has_mask: bool,
    finds_max: bool,
    keeps_remainders: bool,
    terms: _Kinds,
    tiling: tuple[int, ...],
    /,
) -> Variant: ...
def hopper_serving_variants(
    dtype: str,
    stored: str,
    head_size: int,
    value_size: int,
    has_cap: bool,
    has_slopes: bool,
    shares_pool: bool,
    tiling: tuple[int, ...],
    has_few_vectors: bool,
    has_scales: bool,
    keeps_remainders: bool,
    /,
) -> list[Variant]: ...
def portable_calls(which: int, /) -> int: ...
def copy_back_variant(architecture: int, /) -> Variant: ...
def variant_around_cudnn(architecture: int, /) -> Variant: ...
def compile(variant: Variant, /) -> tuple[bytes, str]: ...
def cubin(variant: Variant, /) -> bytes: ...
def count_kernels() -> tuple[int, int]: ...
def problems_of(
    target: str,
    operands: list[tuple[str, tuple[int, ...]]],
    results: list[tuple[str, tuple[int, ...]]],
    attributes: dict[str, bool | int | float | str | tuple[int, ...]],
    /,
) -> list[tuple[bytes, str]]: ...
def plan_without_device(
    problem: bytes, architecture: int, properties: str, compiles: bool, /
) -> str: ...
def plan_cache_info() -> tuple[int, int, int, int]: ...
def clear_plan_cache() -> None: ...
def launched_plans() -> list[tuple[str, str, int]]: ...

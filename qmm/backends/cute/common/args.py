"""The run-time arguments of every CuTe kernel. The entry point and the launcher are both made from this table."""

from typing import Annotated, NamedTuple

Wide = Annotated[int, 64]  # An address, or a stride in bytes. Any other argument has 32 bits.
BIAS_KINDS = {"bfloat16": 1, "float16": 2, "float32": 3}  # 0 is no bias.


class KernelArgs(NamedTuple):
    a: Wide
    a_stride: Wide
    token_scales: Wide
    act_group_scales: Wide
    words: Wide  # See `layouts.fragments`.
    groups: Wide  # See `layouts.groups`.
    rows: Wide  # See `layouts.rows`, for this and the next.
    foldable: Wide
    bias: Wide
    bias_kind: int
    out: Wide
    out_stride: Wide
    workspace: Wide
    ends: Wide
    residual: Wide
    residual_stride: Wide
    experts: int
    m: int
    n: int
    k: int
    record_tiles: int
    plane_rows: int  # Those of a plane of `rows`. A launch may take only some of the weight's.
    split_k: int  # See `planning.grid`, for this and the next five.
    grid: int
    prefetch_tiles: int
    tile_tokens: int
    token_tiles: int
    shared_bytes: int
    # Only an expert layer's products are passed the rest. See `slots`.
    ids: Wide = 0
    id_bytes: int = 0
    top_k: int = 0
    slot_weights: Wide = 0
    weight_kind: int = 0


def passed(routed: bool) -> tuple[str, ...]:
    """The fields that a kernel's entry takes. Each costs the host time."""
    return tuple(name for name in KernelArgs._fields if routed or name not in KernelArgs._field_defaults)

"""The compile-time choices of a kernel, and the shared memory and registers that follow. This imports no DSL.

A stage of the pipeline holds `tile_k` columns of everything that a tile multiplies:

    0              codes_at       records_at       token_scales_at     stage_bytes
    | activations  | weight codes | scale records  | activation scales |
"""

import itertools
from dataclasses import dataclass, field
from typing import ClassVar

from qmm.backends.cute.activations.variant import RowVariant
from qmm.epilogue import PLAIN, Epilogue
from qmm.formats import FORMATS, ceil_div
from qmm.layouts.codecs.table import TABLE_BYTES, TABLES
from qmm.layouts.fragments import BLOCK_ROWS, STRIP_ROWS
from qmm.layouts.groups import TILE_K, Encoding

QUAD_BYTES = 32 * 16  # A warp's fp32 accumulators for 16 features and 8 tokens.
STEP_BYTES = 32  # One MMA's part of a token's row.
WORKSPACE_FEATURES = 8  # Partial sums are [parts, M, N rounded up to this].
HOPPER_SHARED_BYTES = 233_472
RESERVED_SHARED_BYTES = 1024  # The driver takes these in every CTA.


def register_share(ctas: int, warps: int) -> int:
    """The registers of a thread, if an SM holds `ctas` of that many warps. Each of its schedulers has 512 a lane."""
    return min(248, 512 // -(-ctas * warps // 4) // 8 * 8)


@dataclass(unsafe_hash=True)
class Variant:
    """The fields are a kernel's key in the cache. Everything else is derived from them once, and never changed."""

    name: ClassVar[str]  # The kernel's folder, and its name in a `Config`.
    reduces_in_cluster: ClassVar[bool] = False  # Otherwise split-K goes through a workspace.
    dequantizes: ClassVar[bool] = True  # Otherwise the MMA reads the weights from shared memory as they are.
    most_quantized_tokens: ClassVar[int] = 0  # A tile of up to this many can have a `quantizer`.
    can_read_codes: ClassVar[bool] = False
    encoding: Encoding
    operand: str  # "bfloat16", "float16", or the format of quantized activations.
    out_dtype: str
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int  # Those that multiply.
    stages: int
    split: bool = False  # Several CTAs share a tile's K.
    grouped: bool = False  # The weight is a stack of experts (MoE).
    act_group_scales: bool = False  # Activations have a float scale for each K tile.
    scales_2d: bool = False  # The weight's float scales cover blocks of 128x128.
    epilogue: Epilogue = PLAIN
    residual_dtype: str | None = None
    # These are for an expert layer's products. See `base.Routing`.
    gathers: bool = False
    combines: bool = False
    by_slot: bool = False
    unpromoted: bool = False  # FP8 sums stay in the MMA's accumulators, as `precision="fast"` allows.
    widened: bool = field(default=False, kw_only=True)  # The 16-bit activations have a scale for each token.
    quantizer: RowVariant | None = field(default=None, kw_only=True)  # It widens them itself, in this way.
    pairs_gates: bool = field(default=False, kw_only=True)  # See `activation.of`. Batch invariance forbids it.
    reads_codes: bool = field(default=False, kw_only=True)  # It is given FP8 codes, and widens them in registers.
    sm_shared_bytes: int = field(default=HOPPER_SHARED_BYTES, kw_only=True)  # Those of one SM of the card.

    def __post_init__(self) -> None:
        encoding, self.module = self.encoding, f"qmm.backends.cute.kernels.{self.name}.kernel"
        self.sparse, self.act_quantized = encoding.sparse, self.operand in FORMATS
        self.format, self.scales_tokens = encoding.format, self.act_quantized or self.widened
        # A scaled MXFP4 weight is exact in E5M2. Unpromoted sums cannot be scaled by group either, so other weights
        # are scaled in fp16 and then rounded to E4M3.
        has_scales = encoding.scale_dtype is not None and encoding.kind.rounded_to is None
        self.to_e5m2 = has_scales and self.operand == "fp8" and encoding.format == "mxfp4"
        self.rounds_weights = self.unpromoted and has_scales and not self.to_e5m2
        self.mma_type = "e5m2_by_fp8" if self.to_e5m2 else self.operand
        self.decodes_to = "float16" if self.rounds_weights else None if self.act_quantized else self.operand
        self.operand_bits = 16 if not self.act_quantized else 4 if FORMATS[self.operand].element.bits == 4 else 8
        self.strips, self.n_blocks = self.tile_n // STRIP_ROWS, ceil_div(self.tile_n, BLOCK_ROWS)
        self.k_tiles = ceil_div(self.tile_k, TILE_K)  # The K tiles that a stage touches.
        self.round_k = self.k_tiles * TILE_K  # A pass of the mainloop takes whole K tiles, and so whole records.
        self.cluster_split = self.split and self.reduces_in_cluster
        self.workspace_split = self.split and not self.reduces_in_cluster

        self.row_bytes = self.tile_k * (8 if self.reads_codes else self.operand_bits) // 8
        self.panel_bytes = min(self.row_bytes, 128)  # Activations lie in swizzled panels, with rows this long.
        self.activation_bytes = self.tile_m * self.row_bytes
        self.code_bytes = self.strips * self.tile_k * encoding.chunks // TILE_K * encoding.chunk_bytes
        self.record_bytes = self.strips * self.k_tiles * encoding.record_bytes
        self.token_scale_bytes = self._token_scale_bytes()
        self.stage_parts = (self.activation_bytes, self.code_bytes, self.record_bytes, self.token_scale_bytes)
        self.codes_at, self.records_at, self.token_scales_at, self.stage_bytes = itertools.accumulate(self.stage_parts)
        # An expert's rows start anywhere, so a producer's lanes fetch their scales a word each.
        self.gathers_scales = self.grouped and self.token_scale_bytes > 0
        self.preloads_residual = self.residual_dtype in ("bfloat16", "float16") and not self.epilogue.gated
        self.routed = self.gathers or self.combines
        self.knows_work_early = self.combines or not self.grouped  # Before the PDL wait, so that it can prefetch.

        # Each kernel sets these four. The last is an estimate of what a multiplying thread needs not to spill.
        self.shared_bytes = self.ctas_per_sm = self.register_budget = self.fewest_registers = 0
        # A kernel may change the rest.
        self.threads = 32 * self.warps
        self.rings, self.warp_strips = 1, 1  # The pipelines that share a CTA's K, and the strips of a warp.
        self.promotes = False  # Whether each K tile's sum is scaled and added apart from the MMAs.
        self.partials_over_stages = False  # Whether split-K's partial sums reuse the stages' memory.
        self.persistent = False  # Whether a CTA takes one work tile after another.
        self.takes_runs = False  # Whether those can be neighbours. See `scheduler.take_run`.
        self.raster_tokens = 1024  # Tiles that run together come from this many tokens, and so share operands in L2.
        self.tma_boxes: list[tuple[int, int]] = []  # The tokens and bytes of each box that TMA copies.
        self.output_stages = 0  # The stages through which a work tile's outputs leave, if any. See `hopper.drain`.
        self.gather_warps = int(self.gathers or self.gathers_scales)  # The producers that use `cp.async`.
        self.combines_in_cta = False  # Whether a CTA adds up a token's slots, which saves a launch.
        self.stage_readers = self.warps  # The warps that release each stage.
        self.stage_step, self.barrier_step, self.empty_offset = 1, 8, 8 * self.stages  # See `pipeline.Pipeline`.
        self.preloads_epilogue = True  # Whether registers can hold its inputs through the mainloop.
        self.token_widths = range(self.tile_m, 0, -self.tile_m)  # The tokens that an MMA can take, from most to fewest.
        self.balances_tokens = False  # Whether a launch gives tiles even shares of M, so none is nearly empty.

    def _token_scale_bytes(self) -> int:
        return 4 * self.tile_m * self.k_tiles * self.act_group_scales

    @property
    def combines_apart(self) -> bool:
        return self.combines and not self.combines_in_cta

    @property
    def follows_share(self) -> bool:
        """Whether a tile copies, multiplies and reduces no more tokens than the launch gives it."""
        return self.balances_tokens and len(self.token_widths) > 1

    @property
    def ctas_in_shared(self) -> int:
        """The CTAs that an SM has shared memory for."""
        return self.sm_shared_bytes // (self.shared_bytes + RESERVED_SHARED_BYTES)


class WarpTiled(Variant):
    """Each warp multiplies a rectangle of the tile with `mma.sync`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        encoding, act = self.encoding, FORMATS.get(self.operand)
        self.step_k = 8 * STEP_BYTES // self.operand_bits
        self.steps_per_stage = self.tile_k // self.step_k
        self.mma_k = self.step_k * (1 + self.sparse)  # A sparse MMA spans two k-steps, each with half of the tokens.

        # The rest is for quantized activations. See `narrow`.
        self.instruction = "m16n8k32.row.col." + ("s32.s8.s8.s32" if self.operand == "int8" else "f32.e4m3.e4m3.f32")
        self.widens = encoding.kind.element.bits == 4 and self.operand_bits == 8  # Each code gets a byte of the MMA.
        self.table_bytes = TABLES * TABLE_BYTES if self.widens and encoding.codec.name == "table" else 0
        weight_scales = encoding.scale_dtype is not None and not self.table_bytes
        self.promotes = act is not None and act.scale == "float" and (self.act_group_scales or weight_scales)
        self.strip_registers = 20 if self.table_bytes else 12 if self.sparse or encoding.zeros else 10

    def _tile_warps(self, token_warps: int, consumer_groups: int = 1) -> None:
        """Lay out each group's warps, `token_warps` of them along the tokens."""
        self.token_warps, self.consumer_groups = token_warps, consumer_groups
        self.stage_readers = self.warps // consumer_groups
        self.warp_strips = self.strips * token_warps // self.stage_readers
        self.octet_stride = 8 * token_warps
        self.warp_octets = self.tile_m // self.octet_stride
        self.acc_registers = 4 * self.warp_strips * self.warp_octets

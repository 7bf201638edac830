"""The compile-time choices of a kernel, and the shared memory and registers that follow. Hopper's are in `sm90`."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from qmm.formats import FORMATS, ceil_div, round_up
from qmm.layouts.fragments import BLOCK_ROWS, STRIP_ROWS
from qmm.layouts.groups import TILE_K, Encoding

QUAD_BYTES = 32 * 16  # a warp's fp32 sums for 16 features and 8 tokens
STEP_BYTES = 32  # of a token's row, in one MMA
PARTIAL_FEATURES = 8  # partial sums are [parts, M, N rounded up to this]
SM_SHARED_BYTES = 233_472  # Hopper's
SM120_SHARED_BYTES = 102_400
RESERVED_SHARED_BYTES = 1024  # the driver's, in every block
BIAS_KINDS = {"bfloat16": 1, "float16": 2, "float32": 3}  # 0 is no bias


def register_share(blocks: int, warps: int) -> int:
    return min(248, 512 // -(-blocks * warps // 4) // 8 * 8)  # each of an SM's four schedulers has 512 a lane


@dataclass(frozen=True)
class Variant:
    name: ClassVar[str]
    encoding: Encoding
    operand: str  # "bfloat16", "float16", or the format of quantized activations
    out_dtype: str
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int  # that multiply
    stages: int
    stacked: bool = field(default=False, kw_only=True)  # the weight is a stack of experts

    @cached_property
    def strips(self) -> int:
        return self.tile_n // STRIP_ROWS

    @cached_property
    def blocks(self) -> int:
        return ceil_div(self.tile_n, BLOCK_ROWS)

    @cached_property
    def k_tiles(self) -> int:
        """That a stage reaches into."""
        return ceil_div(self.tile_k, TILE_K)

    @cached_property
    def narrow(self) -> bool:
        return self.operand in FORMATS

    @cached_property
    def operand_bits(self) -> int:
        """As activations are stored."""
        return 16 if not self.narrow else 4 if FORMATS[self.operand].element.bits == 4 else 8

    @cached_property
    def code_words(self) -> int:
        """The registers that `decode.load_codes` fills."""
        return 4 if self.encoding.kind.element.bits == 4 and not self.encoding.block_scaled else 8

    @cached_property
    def sparse(self) -> bool:
        return self.encoding.sparse

    @cached_property
    def row_bytes(self) -> int:
        """Of one token in one stage."""
        return self.tile_k * self.operand_bits // 8

    @cached_property
    def activation_bytes(self) -> int:
        """Of one stage, as are the next two."""
        return self.tile_m * self.row_bytes

    @cached_property
    def code_bytes(self) -> int:
        return self.strips * self.tile_k * self.encoding.chunks // TILE_K * self.encoding.chunk_bytes

    @cached_property
    def record_bytes(self) -> int:
        return self.strips * self.k_tiles * self.encoding.record_bytes

    @cached_property
    def token_scale_bytes(self) -> int:
        return 0

    @cached_property
    def stage_bytes(self) -> int:
        return self.activation_bytes + self.code_bytes + self.record_bytes + self.token_scale_bytes

    @cached_property
    def shared_bytes(self) -> int:
        raise NotImplementedError

    @cached_property
    def fitting(self) -> int:
        """Blocks that an SM has shared memory for."""
        return SM_SHARED_BYTES // (self.shared_bytes + RESERVED_SHARED_BYTES)

    @cached_property
    def resident(self) -> int:
        """Blocks that an SM is sure to hold. With two, the next launch starts while this one finishes."""
        return min(self.fitting, 2 if self.warps <= 8 else 1)

    @cached_property
    def fewest_registers(self) -> int:
        """An estimate of what a multiplying thread needs if it is not to spill."""
        raise NotImplementedError

    @cached_property
    def register_budget(self) -> int:
        return register_share(self.resident, self.warps)

    @cached_property
    def widths(self) -> range:
        """How many of a tile's tokens the kernel can choose to multiply, from most to fewest."""
        return range(self.tile_m, 0, -self.tile_m)

    @cached_property
    def evens_tiles(self) -> bool:
        """Whether a launch says how many tokens each tile takes, so that none is left nearly empty."""
        return False

    @cached_property
    def follows_share(self) -> bool:
        """Whether it then copies, multiplies and exchanges no more than those."""
        return self.evens_tiles and len(self.widths) > 1

    @cached_property
    def loads_ends_first(self) -> bool:
        """Whether there are registers to hold the epilogue's inputs through the main loop, hiding their latency."""
        return True


@dataclass(frozen=True)
class Mma(Variant):
    """Warps take turns along K, each with a ring of stages of its own."""

    name = "mma"

    @cached_property
    def token_octets(self) -> int:
        return max(1, self.tile_m // 8)

    @cached_property
    def ring_bytes(self) -> int:
        """A ring ends up holding its warp's sums."""
        return max(self.stages * round_up(self.stage_bytes, 128), self.strips * self.token_octets * QUAD_BYTES)

    @cached_property
    def shared_bytes(self) -> int:
        return self.warps * self.ring_bytes

    @cached_property
    def fewest_registers(self) -> int:
        return 4 * (self.strips + 1) * self.token_octets + self.strips * (self.code_words + 4) + 32


@dataclass(frozen=True)
class WarpTiled(Variant):
    """Each warp multiplies a rectangle of the tile with `mma.sync`."""

    split: bool = False  # blocks share each tile's K, through partial sums

    @cached_property
    def token_warps(self) -> int:
        raise NotImplementedError

    @cached_property
    def slot_bytes(self) -> int:
        raise NotImplementedError

    @cached_property
    def shared_bytes(self) -> int:
        return self.stages * self.slot_bytes

    @cached_property
    def threads(self) -> int:
        return 32 * self.warps

    @cached_property
    def teams(self) -> int:
        """Of warps, each with tiles of its own."""
        return 1

    @cached_property
    def team_warps(self) -> int:
        return self.warps // self.teams

    @cached_property
    def warp_strips(self) -> int:
        return self.strips * self.token_warps // self.team_warps

    @cached_property
    def warp_octets(self) -> int:
        return self.tile_m // self.octet_stride

    @cached_property
    def octet_stride(self) -> int:
        return 8 * self.token_warps

    @cached_property
    def sums(self) -> int:
        """Of one thread."""
        return 4 * self.warp_strips * self.warp_octets

    @cached_property
    def loads_ends_first(self) -> bool:
        return self.sums <= 32

    @cached_property
    def panel_bytes(self) -> int:
        """Tokens lie in shared memory in panels, with rows this long."""
        return min(self.row_bytes, 128)

    @cached_property
    def round_k(self) -> int:
        """The columns of one pass of the main loop: whole K tiles, so that it knows where each scale is."""
        return self.k_tiles * TILE_K


@dataclass(frozen=True)
class Multistage(WarpTiled):
    """All warps fill a ring of stages. Warps that share tokens decode the same weights, so there are few of those."""

    name = "multistage"

    @cached_property
    def token_warps(self) -> int:
        return ceil_div(self.tile_m, 64)

    @cached_property
    def slot_bytes(self) -> int:
        return round_up(self.stage_bytes, 128)

    @cached_property
    def fewest_registers(self) -> int:
        weights = 2 * self.code_words + max(2, self.encoding.record_bytes // 32)
        return self.sums + 4 * self.warp_octets + self.warp_strips * weights + 40

    @cached_property
    def resident(self) -> int:
        return 2 if self.fewest_registers <= register_share(2, self.warps) else 1


@dataclass(frozen=True)
class BlockScaled(WarpTiled):
    """Warps multiply with the block-scaled instruction, fed by one producer warp."""

    name = "blockscaled"
    grouped_tokens: bool = False  # activations have a float scale for each K tile
    block_scales: bool = False  # neighbouring features have the same float scales

    @cached_property
    def token_warps(self) -> int:
        """As many as leave a warp four strips, whose outputs are a whole line of memory."""
        return max(1, min(self.tile_m // 32, 4 * self.team_warps // self.strips))

    @cached_property
    def teams(self) -> int:
        return 2 if self.tile_m == self.tile_n == 128 and not self.promotes else 1

    @cached_property
    def passes_turn_early(self) -> bool:
        """Whether the other team starts during a tile's last MMAs. Six-bit codes in short stages would spill."""
        return self.encoding.kind.element.bits != 6 or self.tile_k >= TILE_K

    @cached_property
    def step_k(self) -> int:
        return 8 * STEP_BYTES // self.operand_bits

    @cached_property
    def mma_k(self) -> int:
        """A sparse MMA spans two steps, and each of those takes half of the warp's tokens through it."""
        return self.step_k * (1 + self.sparse)

    @cached_property
    def steps_per_stage(self) -> int:
        return self.tile_k // self.step_k

    @cached_property
    def scale(self) -> str:
        """The type of the MMA's scales."""
        return "e4m3" if FORMATS[self.operand].scale == "e4m3" else "e8m0"

    @cached_property
    def scale_k(self) -> int:
        return (16 if self.scale == "e4m3" else 32) * (1 + self.sparse)

    @cached_property
    def word_k(self) -> int:
        """The columns that one word of scales covers."""
        return min(4 * self.scale_k, TILE_K)

    @cached_property
    def instruction(self) -> str:
        kind = "mxf8f6f4" if self.operand_bits == 8 else "mxf4nvf4" if self.scale == "e4m3" else "mxf4"
        types = f"f32.{self.encoding.kind.element.name}.{FORMATS[self.operand].element.name}.f32.u{self.scale}"
        return f"m16n8k{self.mma_k}.row.col.kind::{kind}.block_scale.scale_vec::{self.mma_k // self.scale_k}X.{types}"

    @cached_property
    def promotes(self) -> bool:
        """Whether each K tile's sum is multiplied by float scales."""
        return FORMATS[self.operand].scale == "float" and (self.grouped_tokens or self.encoding.scale_dtype is not None)

    @cached_property
    def scale_tile_bytes(self) -> int:
        """The one-byte scales of 128 tokens in one K tile."""
        return 0 if FORMATS[self.operand].scale == "float" else 512 * TILE_K // self.word_k

    @cached_property
    def token_scale_bytes(self) -> int:
        return self.k_tiles * (
            4 * self.tile_m if self.grouped_tokens else ceil_div(self.tile_m, 128) * self.scale_tile_bytes
        )

    @cached_property
    def slot_bytes(self) -> int:
        """A stage and its barriers, up to where the swizzle repeats."""
        return round_up(self.stage_bytes + 16, 8 * self.panel_bytes)

    @cached_property
    def donates_registers(self) -> bool:
        """Whether the producer is a whole warpgroup, which can hand its registers to the others."""
        return self.warps == 8

    @cached_property
    def threads(self) -> int:
        return 32 * self.warps + (128 if self.donates_registers else 32)

    @cached_property
    def loads_ends_first(self) -> bool:
        return self.sums * (1 + self.promotes) <= 64

    @cached_property
    def resident(self) -> int:
        return (
            1 if self.donates_registers or 2 * (self.shared_bytes + RESERVED_SHARED_BYTES) > SM120_SHARED_BYTES else 2
        )

    @cached_property
    def fewest_registers(self) -> int:
        return (
            self.sums * (1 + self.promotes) + (12 if self.sparse else 10) * self.warp_strips + 5 * self.warp_octets + 24
        )

    @cached_property
    def register_budget(self) -> int:
        if self.donates_registers:
            return 252 - self.producer_registers // 2
        return register_share(self.resident, self.warps + 1)

    @cached_property
    def producer_registers(self) -> int:
        return 40 if self.stacked else 24

    @cached_property
    def gathers_scales(self) -> bool:
        """An expert's rows start anywhere, so the producer's lanes fetch their scales a word each."""
        return self.stacked and self.token_scale_bytes > 0

"""The compile-time choices of each kernel, and the shared memory and registers that follow from them."""

from dataclasses import dataclass, field
from typing import ClassVar

from qmm.formats import FORMATS, ceil_div, round_up
from qmm.layouts.fragments import BLOCK_ROWS, STRIP_ROWS
from qmm.layouts.groups import TILE_K, Encoding

QUAD_BYTES = 32 * 16  # a warp's fp32 sums for 16 features and 8 tokens
STEP_BYTES = 32  # of a token's row, in one MMA
TABLES, TABLE_BYTES = 128, 16  # `int4_fp8` has a table of weights for each scale
PARTIAL_FEATURES = 8  # partial sums are [parts, M, N rounded up to this]
LARGEST_CLUSTER = 8
SM_SHARED_BYTES = 233_472  # Hopper's
SM120_SHARED_BYTES = 102_400
RESERVED_SHARED_BYTES = 1024  # the driver's, in every block
BIAS_KINDS = {"bfloat16": 1, "float16": 2, "float32": 3}  # 0 is no bias


def _register_share(blocks: int, warps: int) -> int:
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

    @property
    def strips(self) -> int:
        return self.tile_n // STRIP_ROWS

    @property
    def blocks(self) -> int:
        return self.tile_n // BLOCK_ROWS

    @property
    def k_tiles(self) -> int:
        """That a stage reaches into."""
        return ceil_div(self.tile_k, TILE_K)

    @property
    def narrow(self) -> bool:
        return self.operand in FORMATS

    @property
    def operand_bits(self) -> int:
        """As activations are stored."""
        return 16 if not self.narrow else 4 if FORMATS[self.operand].element.bits == 4 else 8

    @property
    def code_words(self) -> int:
        """The registers that `decode.load_codes` fills."""
        return 4 if self.encoding.kind.element.bits == 4 and not self.encoding.block_scaled else 8

    @property
    def sparse(self) -> bool:
        return self.encoding.sparse

    @property
    def row_bytes(self) -> int:
        """Of one token in one stage."""
        return self.tile_k * self.operand_bits // 8

    @property
    def activation_bytes(self) -> int:
        """Of one stage, as are the next two."""
        return self.tile_m * self.row_bytes

    @property
    def code_bytes(self) -> int:
        return self.strips * self.tile_k * self.encoding.chunks // TILE_K * self.encoding.chunk_bytes

    @property
    def record_bytes(self) -> int:
        return self.strips * self.k_tiles * self.encoding.record_bytes

    @property
    def stage_bytes(self) -> int:
        return self.activation_bytes + self.code_bytes + self.record_bytes

    @property
    def shared_bytes(self) -> int:
        raise NotImplementedError

    @property
    def fitting(self) -> int:
        """Blocks that an SM has shared memory for."""
        return SM_SHARED_BYTES // (self.shared_bytes + RESERVED_SHARED_BYTES)

    @property
    def resident(self) -> int:
        """Blocks that an SM is sure to hold. With two, the next launch starts while this one finishes."""
        return min(self.fitting, 2 if self.warps <= 8 else 1)

    @property
    def fewest_registers(self) -> int:
        """An estimate of what a multiplying thread needs if it is not to spill."""
        raise NotImplementedError

    @property
    def register_budget(self) -> int:
        return _register_share(self.resident, self.warps)

    @property
    def loads_ends_first(self) -> bool:
        """Whether there are registers to hold the epilogue's inputs through the main loop, hiding their latency."""
        return True


@dataclass(frozen=True)
class Mma(Variant):
    """Warps take turns along K, each with a ring of stages of its own."""

    name = "mma"

    @property
    def token_octets(self) -> int:
        return max(1, self.tile_m // 8)

    @property
    def ring_bytes(self) -> int:
        """A ring ends up holding its warp's sums."""
        return max(self.stages * round_up(self.stage_bytes, 128), self.strips * self.token_octets * QUAD_BYTES)

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.ring_bytes

    @property
    def fewest_registers(self) -> int:
        return 4 * (self.strips + 1) * self.token_octets + self.strips * (self.code_words + 4) + 32


@dataclass(frozen=True)
class Wgmma(Variant):
    """Warpgroups take 64-row blocks of a tile, fed by two producer warps."""

    name = "wgmma"
    split: bool = False  # a cluster shares each tile's K
    grouped_tokens: bool = False  # activations have a scale for each K tile
    block_scales: bool = False  # neighbouring features have the same scales

    @property
    def warpgroups(self) -> int:
        return self.warps // 4

    @property
    def blocks_per_warpgroup(self) -> int:
        return self.blocks // self.warpgroups

    @property
    def promotes(self) -> bool:
        """Hopper sums FP8 products in about 14 bits, so each K tile's sum moves to real fp32."""
        return self.operand == "fp8"

    @property
    def widens(self) -> bool:
        """Whether 4-bit weights are decoded for an 8-bit MMA."""
        return self.narrow and self.code_words == 4

    @property
    def piece(self) -> int:
        """The tokens of one MMA."""
        if not self.promotes:
            return self.tile_m
        most = 128 if self.widens and not self.grouped_tokens else 64
        return max(size for size in range(8, most + 1, 8) if self.tile_m % size == 0)

    @property
    def reads_ahead(self) -> bool:
        """Whether a promoting loop reads a stage's weights during the stage before."""
        return not self.widens or self.registers(1) + 16 <= self.register_budget

    @property
    def loads_ends_first(self) -> bool:
        return not self.promotes or self.registers(1) <= self.register_budget

    @property
    def table_bytes(self) -> int:
        return TABLES * TABLE_BYTES if self.widens and self.encoding.kind.rounded_to is not None else 0

    @property
    def token_scale_bytes(self) -> int:
        return 4 * self.tile_m if self.grouped_tokens else 0

    @property
    def stage_bytes(self) -> int:
        return super().stage_bytes + self.token_scale_bytes

    @property
    def gathers_scales(self) -> bool:
        """An expert's rows start anywhere, so the producer's lanes fetch their scales a word each."""
        return self.stacked and self.grouped_tokens

    @property
    def quads(self) -> int:
        return self.strips * self.tile_m // 8

    @property
    def inbox_bytes(self) -> int:
        """Room for every block's part of the quads that this block adds up."""
        return (self.quads + LARGEST_CLUSTER - 1) * QUAD_BYTES if self.split else 0

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + 16) + self.table_bytes + self.inbox_bytes + 16

    def registers(self, batch: int) -> int:
        """An estimate for a multiplying thread that decodes `batch` k-steps at a time."""
        blocks = self.blocks_per_warpgroup
        sums = blocks * self.tile_m // 2
        if self.promotes:
            weights = 20 if self.widens else 16
            return sums + min(sums, 64) + weights * blocks + (self.piece // 4 if self.grouped_tokens else 0) + 16
        words = blocks * (self.code_words + self.encoding.record_bytes // 32)
        return sums + 8 * batch * blocks + words + 32

    @property
    def fewest_registers(self) -> int:
        """A promoting loop that is a little short spills, but works."""
        return self.registers(1) - (20 if self.promotes and self.warpgroups == 3 else 0)

    @property
    def resident(self) -> int:
        return 2 if self.fitting > 1 and self.registers(2) <= _register_share(2, self.warps + 2) else 1

    @property
    def donates_registers(self) -> bool:
        """Whether the producers are a whole warpgroup, which can hand its registers to the others."""
        return self.resident == 1 and self.warpgroups > 1

    @property
    def threads(self) -> int:
        return 32 * self.warps + (128 if self.donates_registers else 64)

    @property
    def register_budget(self) -> int:
        if self.donates_registers:
            return (512 - self.producer_registers) // self.warpgroups // 8 * 8
        return _register_share(self.resident, self.warps + 2)

    @property
    def producer_registers(self) -> int:
        if self.warpgroups == 3:  # finding a tile's expert takes more than 32, where the others can spare them
            return 56 if self.stacked and self.tile_m < 176 and not self.promotes else 32
        return 24 if self.promotes and self.tile_m > 192 and not self.stacked else 40

    @property
    def steps(self) -> int:
        """The MMAs along a K tile."""
        return self.row_bytes // STEP_BYTES // (1 + self.sparse)

    @property
    def batch(self) -> int:
        """The k-steps decoded between waits: as many as there are registers for."""
        # An expert's addresses stay in registers, and ptxas runs the MMAs one by one if it is short of any.
        budget = self.register_budget - (14 if self.stacked and self.blocks_per_warpgroup > 1 else 0)
        return next((batch for batch in (self.steps // 2, 2) if self.registers(batch) <= budget), 1)


@dataclass(frozen=True)
class Direct(Wgmma):
    """Two warpgroups take half of a tile's tokens each, and the MMA reads the weights from shared memory."""

    name = "direct"

    @property
    def piece(self) -> int:
        """The features of one MMA."""
        return 128 if self.tile_n == 256 else self.tile_n

    @property
    def starts_ahead(self) -> bool:
        """Whether a stage's first MMA starts in the pass before. Other tiles lose more by freeing their stage later."""
        return self.grouped_tokens and (self.tile_m, self.tile_n) == (256, 128)

    def registers(self, batch: int) -> int:
        return self.tile_m * self.tile_n // 256 + self.piece // 2 + 4 * self.blocks + 24

    @property
    def producer_registers(self) -> int:
        return 40


@dataclass(frozen=True)
class WarpTiled(Variant):
    """Each warp multiplies a rectangle of the tile with `mma.sync`."""

    split: bool = False  # blocks share each tile's K, through partial sums

    @property
    def token_warps(self) -> int:
        raise NotImplementedError

    @property
    def slot_bytes(self) -> int:
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.slot_bytes

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def teams(self) -> int:
        """Of warps, each with tiles of its own."""
        return 1

    @property
    def team_warps(self) -> int:
        return self.warps // self.teams

    @property
    def warp_strips(self) -> int:
        return self.strips * self.token_warps // self.team_warps

    @property
    def warp_octets(self) -> int:
        return self.tile_m // self.octet_stride

    @property
    def octet_stride(self) -> int:
        return 8 * self.token_warps

    @property
    def sums(self) -> int:
        """Of one thread."""
        return 4 * self.warp_strips * self.warp_octets

    @property
    def loads_ends_first(self) -> bool:
        return self.sums <= 32

    @property
    def panel_bytes(self) -> int:
        """Tokens lie in shared memory in panels, with rows this long."""
        return min(self.row_bytes, 128)

    @property
    def round_k(self) -> int:
        """The columns of one pass of the main loop: whole K tiles, so that it knows where each scale is."""
        return self.k_tiles * TILE_K


@dataclass(frozen=True)
class Multistage(WarpTiled):
    """All warps fill a ring of stages. Warps that share tokens decode the same weights, so there are few of those."""

    name = "multistage"

    @property
    def token_warps(self) -> int:
        return ceil_div(self.tile_m, 64)

    @property
    def slot_bytes(self) -> int:
        return round_up(self.stage_bytes, 128)

    @property
    def fewest_registers(self) -> int:
        weights = 2 * self.code_words + max(2, self.encoding.record_bytes // 32)
        return self.sums + 4 * self.warp_octets + self.warp_strips * weights + 40

    @property
    def resident(self) -> int:
        return 2 if self.fewest_registers <= _register_share(2, self.warps) else 1


@dataclass(frozen=True)
class BlockScaled(WarpTiled):
    """Warps multiply with the block-scaled instruction, fed by one producer warp."""

    name = "blockscaled"
    grouped_tokens: bool = False  # activations have a float scale for each K tile
    block_scales: bool = False  # neighbouring features have the same float scales

    @property
    def token_warps(self) -> int:
        """As many as leave a warp four strips, whose outputs are a whole line of memory."""
        return max(1, min(self.tile_m // 32, 4 * self.team_warps // self.strips))

    @property
    def teams(self) -> int:
        return 2 if self.tile_m == self.tile_n == 128 and not self.promotes else 1

    @property
    def passes_turn_early(self) -> bool:
        """Whether the other team starts during a tile's last MMAs. Six-bit codes in short stages would spill."""
        return self.encoding.kind.element.bits != 6 or self.tile_k >= TILE_K

    @property
    def step_k(self) -> int:
        return 8 * STEP_BYTES // self.operand_bits

    @property
    def mma_k(self) -> int:
        """A sparse MMA spans two steps, and each of those takes half of the warp's tokens through it."""
        return self.step_k * (1 + self.sparse)

    @property
    def steps_per_stage(self) -> int:
        return self.tile_k // self.step_k

    @property
    def scale(self) -> str:
        """The type of the MMA's scales."""
        return "e4m3" if FORMATS[self.operand].scale == "e4m3" else "e8m0"

    @property
    def scale_k(self) -> int:
        return (16 if self.scale == "e4m3" else 32) * (1 + self.sparse)

    @property
    def word_k(self) -> int:
        """The columns that one word of scales covers."""
        return min(4 * self.scale_k, TILE_K)

    @property
    def instruction(self) -> str:
        kind = "mxf8f6f4" if self.operand_bits == 8 else "mxf4nvf4" if self.scale == "e4m3" else "mxf4"
        types = f"f32.{self.encoding.kind.element.name}.{FORMATS[self.operand].element.name}.f32.u{self.scale}"
        return f"m16n8k{self.mma_k}.row.col.kind::{kind}.block_scale.scale_vec::{self.mma_k // self.scale_k}X.{types}"

    @property
    def promotes(self) -> bool:
        """Whether each K tile's sum is multiplied by float scales."""
        return FORMATS[self.operand].scale == "float" and (self.grouped_tokens or self.encoding.scale_dtype is not None)

    @property
    def scale_tile_bytes(self) -> int:
        """The one-byte scales of 128 tokens in one K tile."""
        return 0 if FORMATS[self.operand].scale == "float" else 512 * TILE_K // self.word_k

    @property
    def token_scale_bytes(self) -> int:
        return self.k_tiles * (
            4 * self.tile_m if self.grouped_tokens else ceil_div(self.tile_m, 128) * self.scale_tile_bytes
        )

    @property
    def stage_bytes(self) -> int:
        return super().stage_bytes + self.token_scale_bytes

    @property
    def slot_bytes(self) -> int:
        """A stage and its barriers, up to where the swizzle repeats."""
        return round_up(self.stage_bytes + 16, 8 * self.panel_bytes)

    @property
    def donates_registers(self) -> bool:
        """Whether the producer is a whole warpgroup, which can hand its registers to the others."""
        return self.warps == 8

    @property
    def threads(self) -> int:
        return 32 * self.warps + (128 if self.donates_registers else 32)

    @property
    def loads_ends_first(self) -> bool:
        return self.sums * (1 + self.promotes) <= 64

    @property
    def resident(self) -> int:
        return (
            1 if self.donates_registers or 2 * (self.shared_bytes + RESERVED_SHARED_BYTES) > SM120_SHARED_BYTES else 2
        )

    @property
    def fewest_registers(self) -> int:
        return (
            self.sums * (1 + self.promotes) + (12 if self.sparse else 10) * self.warp_strips + 5 * self.warp_octets + 24
        )

    @property
    def register_budget(self) -> int:
        if self.donates_registers:
            return 252 - self.producer_registers // 2
        return _register_share(self.resident, self.warps + 1)

    @property
    def producer_registers(self) -> int:
        return 40 if self.stacked else 24

    @property
    def gathers_scales(self) -> bool:
        """An expert's rows start anywhere, so the producer's lanes fetch their scales a word each."""
        return self.stacked and self.token_scale_bytes > 0

"""The compile-time choices of each kernel, and the shared memory and registers that follow from them."""

from dataclasses import dataclass
from typing import ClassVar

from qmm.formats import round_up
from qmm.layouts.fragments import BLOCK_ROWS, STRIP_ROWS
from qmm.layouts.groups import TILE_K, Encoding

QUAD_BYTES = 32 * 16  # a warp's fp32 sums for 16 features and 8 tokens
LARGEST_CLUSTER = 8
SM_SHARED_BYTES = 233_472
RESERVED_SHARED_BYTES = 1024  # the driver's, in every block
BIAS_KINDS = {"bfloat16": 1, "float16": 2, "float32": 3}  # 0 is no bias


@dataclass(frozen=True)
class Variant:
    name: ClassVar[str]
    encoding: Encoding
    operand: str  # the MMA's: "bfloat16", "float16", "fp8" or "int8"
    out_dtype: str
    tile_m: int
    tile_n: int
    warps: int  # that multiply
    stages: int

    @property
    def strips(self) -> int:
        return self.tile_n // STRIP_ROWS

    @property
    def narrow(self) -> bool:
        return self.operand in ("fp8", "int8")

    @property
    def activation_bytes(self) -> int:
        """Of one stage, as are the next two."""
        return self.tile_m * TILE_K * (1 if self.narrow else 2)

    @property
    def code_bytes(self) -> int:
        return self.strips * 2 * self.encoding.chunk_bytes

    @property
    def record_bytes(self) -> int:
        return self.strips * self.encoding.record_bytes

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


@dataclass(frozen=True)
class Wgmma(Variant):
    """Warpgroups take 64-row blocks of a tile, fed by one producer warp."""

    name = "wgmma"
    split: bool = False  # a cluster shares each tile's K
    grouped_tokens: bool = False  # activations have a scale for each K tile
    block_scales: bool = False  # neighbouring features have the same scales

    @property
    def warpgroups(self) -> int:
        return self.warps // 4

    @property
    def blocks(self) -> int:
        return self.tile_n // BLOCK_ROWS

    @property
    def blocks_per_warpgroup(self) -> int:
        return self.blocks // self.warpgroups

    @property
    def promotes(self) -> bool:
        """Hopper sums FP8 products in about 14 bits, so each K tile's sum moves to real fp32."""
        return self.operand == "fp8"

    @property
    def piece(self) -> int:
        """The tokens of one MMA."""
        if not self.promotes:
            return self.tile_m
        return max(size for size in range(8, 65, 8) if self.tile_m % size == 0)

    @property
    def takes_turns(self) -> bool:
        """Whether two warpgroups alternate on the tensor cores, a stage each."""
        return self.promotes and self.warpgroups == 2 and self.blocks_per_warpgroup * self.tile_m >= 128

    @property
    def token_scale_bytes(self) -> int:
        return 4 * self.tile_m if self.grouped_tokens else 0

    @property
    def stage_bytes(self) -> int:
        return super().stage_bytes + self.token_scale_bytes

    @property
    def quads(self) -> int:
        return self.strips * self.tile_m // 8

    @property
    def inbox_bytes(self) -> int:
        """Room for every block's part of the quads that this block adds up."""
        return (self.quads + LARGEST_CLUSTER - 1) * QUAD_BYTES if self.split else 0

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + 16) + self.inbox_bytes + 16

    def registers(self, batch: int) -> int:
        """An estimate for a multiplying thread that decodes `batch` k-steps at a time."""
        blocks = self.blocks_per_warpgroup
        sums = blocks * self.tile_m // 2
        if self.promotes:
            return sums + min(sums, 64) + 16 * blocks + 16
        words = blocks * (self.encoding.kind.element.bits + self.encoding.record_bytes // 32)
        return sums + 8 * batch * blocks + words + 32

    @property
    def resident(self) -> int:
        return 2 if self.fitting > 1 and self.registers(2) <= self._register_share(2, self.warps + 1) else 1

    @property
    def donates_registers(self) -> bool:
        """Whether the producer is a whole warpgroup, which can hand its registers to the others."""
        return self.resident == 1 and self.warpgroups > 1

    @property
    def threads(self) -> int:
        return 32 * self.warps + (128 if self.donates_registers else 32)

    @property
    def register_budget(self) -> int:
        if self.donates_registers:
            return 160 if self.warpgroups == 3 else 252 - self.producer_registers // 2
        return self._register_share(self.resident, self.warps + 1)

    @property
    def producer_registers(self) -> int:
        return {2: 24, 3: 32, 4: 40}[self.blocks]

    @property
    def batch(self) -> int:
        """The k-steps decoded between waits: as many as there are registers for."""
        most = 2 if self.narrow else 4
        return next((batch for batch in (most, 2) if self.registers(batch) <= self.register_budget), 1)

    @staticmethod
    def _register_share(blocks: int, warps: int) -> int:
        return min(248, 512 // -(-blocks * warps // 4) // 8 * 8)  # each of an SM's four schedulers has 512 a lane

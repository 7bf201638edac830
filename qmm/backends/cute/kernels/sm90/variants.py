"""The compile-time choices of the `wgmma` and `direct` kernels, and the shared memory and registers that follow."""

from dataclasses import dataclass
from functools import cached_property

from qmm.backends.cute.kernels.variants import QUAD_BYTES, STEP_BYTES, Variant, register_share

TABLES, TABLE_BYTES = 128, 16  # `int4_fp8` has a table of weights for each scale
LARGEST_CLUSTER = 8


@dataclass(frozen=True)
class Wgmma(Variant):
    """Warpgroups take 64-row blocks of a tile, fed by two producer warps."""

    name = "wgmma"
    split: bool = False  # a cluster shares each tile's K
    grouped_tokens: bool = False  # activations have a scale for each K tile
    block_scales: bool = False  # neighbouring features have the same scales

    @cached_property
    def warpgroups(self) -> int:
        return self.warps // 4

    @cached_property
    def blocks_per_warpgroup(self) -> int:
        return self.blocks // self.warpgroups

    @cached_property
    def promotes(self) -> bool:
        """Hopper sums FP8 products in about 14 bits, so each K tile's sum moves to real fp32."""
        return self.operand == "fp8"

    @cached_property
    def widens(self) -> bool:
        """Whether 4-bit weights are decoded for an 8-bit MMA."""
        return self.narrow and self.code_words == 4

    @cached_property
    def widths(self) -> range:
        if self.promotes or self.tile_m <= 64:  # decoding limits a small tile, and a jump would add to that
            return range(self.tile_m, 0, -self.tile_m)
        count = 8 if self.blocks_per_warpgroup == 1 else 3  # each adds to the time that ptxas takes
        if self.stacked:  # an expert's last tile can have any number of rows
            return range(self.tile_m, 16, -32 if self.tile_m > 128 else -16)[:count]
        return range(self.tile_m, self.tile_m // 2, -16 if self.narrow else -8)[:count]

    @cached_property
    def compiles_slowly(self) -> bool:
        """Whether a second copy of the loop over tiles, for weights that cannot be folded, would take seconds."""
        return self.blocks_per_warpgroup * self.tile_m > 128

    @cached_property
    def head(self) -> int:
        """Tokens that have MMAs of their own, ahead of the jump to a width. That halves the time that ptxas takes.

        It slows a ring of two stages, and a sparse kernel has few enough MMAs as it is.
        """
        return 128 if len(self.widths) > 4 and self.widths[-1] > 192 and self.stages > 2 and not self.sparse else 0

    @cached_property
    def evens_tiles(self) -> bool:
        return not self.stacked and self.tile_m > 64

    @cached_property
    def piece(self) -> int:
        """The tokens of one MMA."""
        if not self.promotes:
            return self.tile_m
        most = 128 if self.widens and not self.grouped_tokens else 64
        return max(size for size in range(8, most + 1, 8) if self.tile_m % size == 0)

    @cached_property
    def reads_ahead(self) -> bool:
        """Whether a promoting loop reads a stage's weights during the stage before."""
        return not self.widens or self.registers(1) + 16 <= self.register_budget

    @cached_property
    def loads_ends_first(self) -> bool:
        return not self.promotes or self.registers(1) <= self.register_budget

    @cached_property
    def table_bytes(self) -> int:
        return TABLES * TABLE_BYTES if self.widens and self.encoding.kind.rounded_to is not None else 0

    @cached_property
    def token_scale_bytes(self) -> int:
        return 4 * self.tile_m if self.grouped_tokens else 0

    @cached_property
    def gathers_scales(self) -> bool:
        """An expert's rows start anywhere, so the producer's lanes fetch their scales a word each."""
        return self.stacked and self.grouped_tokens

    @cached_property
    def quads(self) -> int:
        return self.strips * self.tile_m // 8

    @cached_property
    def inbox_bytes(self) -> int:
        """Room for every block's part of the quads that this block adds up."""
        return (self.quads + LARGEST_CLUSTER - 1) * QUAD_BYTES if self.split else 0

    @cached_property
    def inbox_in_ring(self) -> bool:
        """Whether the inbox takes the place of the stages, at the price of a barrier across the cluster."""
        return self.split and not self.stacked and self.tile_m >= 128 and self.tile_m * self.tile_n > 128 * 64

    @cached_property
    def buffer_bytes(self) -> int:
        """All but the barriers."""
        ring = self.stages * self.stage_bytes + self.table_bytes
        return max(ring, self.inbox_bytes) if self.inbox_in_ring else ring + self.inbox_bytes

    @cached_property
    def shared_bytes(self) -> int:
        return self.buffer_bytes + 16 * (self.stages + 1)

    def registers(self, batch: int) -> int:
        """An estimate for a multiplying thread that decodes `batch` k-steps at a time."""
        blocks = self.blocks_per_warpgroup
        sums = blocks * self.tile_m // 2
        if self.promotes:
            weights = 20 if self.widens else 16
            parts = self.piece // (1 + self.widens) if self.tile_m > 256 else min(sums, 64)
            return sums + parts + weights * blocks + (self.piece // 4 if self.grouped_tokens else 0) + 16
        words = blocks * (self.code_words + self.encoding.record_bytes // 32)
        return sums + 8 * batch * blocks + words + 32

    @cached_property
    def fewest_registers(self) -> int:
        """A promoting loop that is a little short spills, but works."""
        return self.registers(1) - (20 if self.promotes and self.warpgroups == 3 else 0)

    @cached_property
    def resident(self) -> int:
        return 2 if self.fitting > 1 and self.registers(2) <= register_share(2, self.warps + 2) else 1

    @cached_property
    def donates_registers(self) -> bool:
        """Whether the producers are a whole warpgroup, which can hand its registers to the others."""
        return self.resident == 1 and self.warpgroups > 1

    @cached_property
    def threads(self) -> int:
        return 32 * self.warps + (128 if self.donates_registers else 64)

    @cached_property
    def register_budget(self) -> int:
        if self.donates_registers:
            return (512 - self.producer_registers) // self.warpgroups // 8 * 8
        return register_share(self.resident, self.warps + 2)

    @cached_property
    def producer_registers(self) -> int:
        if self.warpgroups == 3:  # finding a tile's expert takes more than 32, where the others can spare them
            return 56 if self.stacked and self.tile_m < 176 and not self.promotes else 32
        return 24 if self.promotes and self.tile_m > 192 and not self.stacked else 40

    @cached_property
    def steps(self) -> int:
        """The MMAs along a K tile."""
        return self.row_bytes // STEP_BYTES // (1 + self.sparse)

    @cached_property
    def batch(self) -> int:
        """The k-steps decoded between waits: as many as there are registers for."""
        # An expert's addresses stay in registers, and ptxas runs the MMAs one by one if it is short of any.
        budget = self.register_budget - (14 if self.stacked and self.blocks_per_warpgroup > 1 else 0)
        return next((batch for batch in (self.steps // 2, 2) if self.registers(batch) <= budget), 1)


@dataclass(frozen=True)
class Direct(Wgmma):
    """Warpgroups share out a tile's tokens, and the MMA reads the weights from shared memory."""

    name = "direct"

    @cached_property
    def piece(self) -> int:
        """The features of one MMA."""
        fits = self._registers(self.tile_n) <= (160 if self.warpgroups == 3 else 232)
        return self.tile_n if fits else self.tile_n // 2

    @cached_property
    def starts_ahead(self) -> bool:
        """Whether a stage's first MMA starts in the pass before. Other tiles lose more by freeing their stage later."""
        return self.grouped_tokens and (self.tile_m, self.tile_n) == (256, 128)

    def _registers(self, piece: int) -> int:
        return self.tile_m * self.tile_n // (32 * self.warps) + piece // 2 + 16

    def registers(self, batch: int) -> int:
        return self._registers(self.piece)

    @cached_property
    def loads_ends_first(self) -> bool:
        return self.registers(1) + 4 * self.blocks + 8 <= self.register_budget

    @cached_property
    def producer_registers(self) -> int:
        return 32 if self.warpgroups == 3 else 40

"""The shared memory and registers that Hopper's warp-specialised kernels have in common."""

import itertools

from qmm.backends.cute.common.variant import QUAD_BYTES, STEP_BYTES, Variant, register_share
from qmm.formats import ceil_div, round_up
from qmm.layouts.codecs.table import TABLE_BYTES, TABLES

LARGEST_CLUSTER = 8


class Hopper(Variant):
    reduces_in_cluster = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.warpgroups, self.persistent = self.warps // 4, not self.split
        self.steps = self.row_bytes // STEP_BYTES // (1 + self.sparse)  # The MMAs along a K tile.
        # Hopper sums FP8 in about 14 bits, so each K tile's sum moves to fp32.
        self.promotes = self.operand == "fp8" and not self.unpromoted
        self.balances_tokens = not self.grouped and self.tile_m > 64
        self.takes_runs = self.combines and self.persistent and not self.by_slot and self.tile_m <= 64
        self.weight_runs = 1  # The pieces in which a block's K tile is copied.
        self.batches = self.strips  # The runs of quads that a tile's sums come in. See `cluster`.
        self._shape_mmas()
        half = self.tile_m // 2 if self.tile_m >= 32 else self.tile_m
        self.tma_boxes = [(half, 128), *[(round_up(self.tile_m // 8, 8), 128)] * self.follows_share]
        self.tma_boxes *= not self.gathers

        # Each part of the stages has a plane of its own. Then come any tables, split-K's partial sums and the barriers.
        self.table_bytes = TABLES * TABLE_BYTES if self.act_quantized and self.encoding.codec.name == "table" else 0
        *self.planes, end = itertools.accumulate([*(self.stages * x for x in self.stage_parts), self.table_bytes])
        self.quads = self.strips * self.tile_m // 8
        self.reduced_together = min(4, ceil_div(self.quads // self.batches, 2))  # A warp's quads, after a split.
        # A large tile's partial sums take the place of the stages, at the price of a barrier across the cluster.
        is_large = self.tile_m >= 128 and self.tile_m * self.tile_n > 128 * 64
        self.partials_over_stages = self.split and is_large and not self.grouped
        self.partials_at = 0 if self.partials_over_stages else end
        self.barriers_at = max(end, self.partials_at + (self.quads + LARGEST_CLUSTER - 1) * QUAD_BYTES * self.split)
        # The ring's barriers are followed by the cluster's one, or else by the drain's.
        self.shared_bytes = self.barriers_at + 16 * self.stages + (16 if self.split else 8 * self.stages)

        self.ctas_per_sm = 1 + (self.ctas_in_shared > 1 and self.registers(2) <= register_share(2, self.warps + 2))
        # The producers are then a whole warpgroup, which can hand its registers to the others.
        self.donates_registers = self.ctas_per_sm == 1 and self.warpgroups > 1
        self._plan_drain()
        self.threads += 128 if self.donates_registers else 96 if self.output_stages else 64
        self.gather_warps *= 3 if self.gathers and self.donates_registers else 1
        self.producer_registers = self._producer_registers()
        donated = (512 - self.producer_registers) // self.warpgroups // 8 * 8
        self.register_budget = donated if self.donates_registers else register_share(self.ctas_per_sm, self.warps + 2)
        # A promoting loop that is a little short spills, but works.
        self.fewest_registers = self.registers(1) - (20 if self.promotes and self.warpgroups == 3 else 0)

    def _plan_drain(self) -> None:
        """Give a tile `output_stages` if `drain` can take its outputs."""
        self.output_panels, rest = divmod(self.tile_n >> self.epilogue.gated, 64)
        stages = ceil_div(128 * self.output_panels, self.row_bytes)
        has_warp = self.persistent and self.ctas_per_sm == 1 and not self.gathers
        fits = "float32" not in (self.out_dtype, self.residual_dtype) and not rest and stages < self.stages
        # It pays for a residual, or where decoding keeps the consumers busy. Other kernels would only end later.
        is_busy = self.unpromoted and self.encoding.kind.element.bits < 8 and not self.grouped
        pays = self.residual_dtype is not None or is_busy
        self.output_stages = stages * (has_warp and fits and pays and 64 <= self.tile_m <= 256)

    def _shape_mmas(self) -> None:
        """Set `mma_n`, and whatever else `registers` needs."""
        raise NotImplementedError

    def registers(self, k_unroll: int) -> int:
        """An estimate of a multiplying thread's registers, if it dequantizes `k_unroll` k-steps at a time."""
        raise NotImplementedError

    def _producer_registers(self) -> int:
        return 32 if self.warpgroups == 3 else 40

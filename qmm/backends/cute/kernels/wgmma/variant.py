"""The MMAs and registers of the `wgmma` kernel."""

from qmm.backends.cute.hopper.variant import Hopper


class Wgmma(Hopper):
    name = "wgmma"

    def _shape_mmas(self) -> None:
        self.warpgroup_blocks = self.n_blocks // self.warpgroups
        self.widens = self.act_quantized and self.encoding.codec.registers == 4  # W4A8: codes become bytes.
        most = 128 if self.widens and not self.act_group_scales else 64
        divisors = (size for size in range(8, most + 1, 8) if self.tile_m % size == 0)
        self.mma_n = max(divisors) if self.promotes else self.tile_m  # The tokens of one MMA.
        if not self.promotes and self.tile_m > 64:  # Dequantizing limits a smaller tile, and a jump would add to that.
            count = 8 if self.warpgroup_blocks == 1 else 3  # Each adds to the time that ptxas takes.
            if self.grouped:  # An expert's last tile can have any number of rows.
                self.token_widths = range(self.tile_m, 16, -32 if self.tile_m > 128 else -16)[:count]
            else:
                self.token_widths = range(self.tile_m, self.tile_m // 2, -16 if self.act_quantized else -8)[:count]

    def registers(self, k_unroll: int) -> int:
        blocks = self.warpgroup_blocks
        acc = blocks * self.tile_m // 2
        if self.promotes:
            weights = 28 if self.to_e5m2 else 20 if self.widens else 16
            parts = self.mma_n // (1 + self.widens) if self.tile_m > 256 else min(acc, 64)
            return acc + parts + weights * blocks + (self.mma_n // 4 if self.act_group_scales else 0) + 16
        scales = 8 if self.table_bytes else self.encoding.record_bytes // 32
        return acc + blocks * (8 * k_unroll + self.encoding.codec.registers + scales) + 32

    def _producer_registers(self) -> int:
        if self.warpgroups == 3:  # Finding a tile's expert takes more than 32, where the others can spare them.
            return 56 if self.grouped and self.tile_m < 176 and not self.promotes else 32
        return 24 if self.promotes and self.tile_m > 192 and not self.grouped else 40

    def _reads_ahead(self, budget: int) -> bool:
        """Whether the mainloop reads a stage's weights during the stage before."""
        if self.promotes:
            return not self.widens or self.registers(1) + 16 <= self.register_budget
        words = self.warpgroup_blocks * (self.encoding.codec.registers * 2 + self.encoding.record_bytes // 32)
        is_exposed = self.tile_m <= 64 or self.warpgroups == 1  # No other MMAs run long enough to hide the reads.
        pays = is_exposed and self.stages > 2 and not (self.act_quantized or self.sparse)
        # Wide grouped tiles lose 3% by it, except in an expert layer, where they gain a little.
        pays = pays and not (self.grouped and not self.routed and self.warpgroup_blocks > 1)
        return pays and self.registers(self.k_unroll) + words <= budget

    def __post_init__(self) -> None:
        super().__post_init__()
        self.preloads_epilogue = not self.promotes or self.registers(1) <= self.register_budget
        # Whether a thread's two quads are of neighbouring features, which halves its stores. Wider codes are left out,
        # since `ldmatrix` deals bytes out to fixed lanes.
        is_plain = self.encoding.kind.element.bits == 4 and not (self.split or self.sparse or self.promotes)
        is_wide_enough = self.tile_m > (32 if self.epilogue.gated else 64)
        self.joins_blocks = is_plain and self.warpgroup_blocks == 2 and is_wide_enough

        # The rest works around ptxas. It serialises the MMAs if it is short of any register, so the k-steps between
        # waits are only as many as fit, beside an expert's addresses.
        budget = self.register_budget - (14 if self.grouped and self.warpgroup_blocks > 1 else 0)
        self.k_unroll = next((steps for steps in (self.steps // 2, 2) if self.registers(steps) <= budget), 1)
        self.reads_ahead = self._reads_ahead(budget)
        # It would take seconds over a second copy of the loop over tiles, for weights that cannot be folded.
        self.compiles_slowly = self.warpgroup_blocks * self.tile_m > 128
        # Only a small tile has the registers to hold its residual through the mainloop.
        is_large = self.promotes or self.compiles_slowly or self.warps == 12
        self.holds_residual = self.preloads_residual and not (is_large or self.output_stages)
        # After a split, the registers are worth more to the mainloop of any but the smallest tile.
        if self.holds_residual and self.split and self.tile_m * self.tile_n > 64 * 64:
            self.holds_residual = self.preloads_residual = False
        # Compiling takes half as long if the first tokens have MMAs of their own, ahead of the jump to a width. That
        # slows a ring of two stages, and a sparse kernel has few enough MMAs as it is.
        is_wide = len(self.token_widths) > 4 and self.token_widths[-1] > 192
        self.fixed_n = 128 if is_wide and self.stages > 2 and not self.sparse else 0

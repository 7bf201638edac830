"""The MMAs and registers of the `direct` kernel."""

from qmm.backends.cute.hopper.variant import Hopper


class Direct(Hopper):
    name, dequantizes = "direct", False

    def _shape_mmas(self) -> None:
        self.batches = self.warps
        self.mma_n = self.tile_n  # The features of one MMA.
        if self.registers(1) > (160 if self.warpgroups == 3 else 232):
            self.mma_n //= 2
        self.weight_runs = 2 if self.n_blocks > 1 else 1  # The MMA needs each chunk's strips evenly spaced.

    def registers(self, k_unroll: int) -> int:
        return self.tile_m * self.tile_n // (32 * self.warps) + self.mma_n // 2 + 16

    def __post_init__(self) -> None:
        super().__post_init__()
        self.preloads_epilogue = self.registers(1) + 4 * self.n_blocks + 8 <= self.register_budget
        # Whether a stage's first MMA starts in the pass before. Other tiles lose more by freeing their stage later.
        self.starts_ahead = self.act_group_scales and (self.tile_m, self.tile_n) == (256, 128)
        # Narrow MMAs keep shared memory busy, so a read that follows them would outlast them.
        self.reads_scales_first = self.tile_n == 64

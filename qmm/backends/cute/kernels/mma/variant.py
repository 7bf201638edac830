"""The shared memory and registers of the `mma` kernel."""

from qmm.backends.cute.common.variant import QUAD_BYTES, Variant, register_share
from qmm.formats import round_up


class Mma(Variant):
    name = "mma"
    most_quantized_tokens = 4  # Each CTA repeats that work, so for more it costs more than a launch.
    can_read_codes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.raster_tokens = 0  # Few tokens need no raster groups, and their latency has no room for more divisions.
        self.rings, self.token_octets = self.warps, max(1, self.tile_m // 8)
        self.row_lanes = self.row_bytes // 16  # The lanes that copy one token's part of a stage.
        self.copied_rows = range(0, self.tile_m, 32 // self.row_lanes)  # The first of each of a warp's copies.
        self.combines_in_cta = self.combines and self.by_slot
        self.quads = self.strips * self.token_octets
        self.slot_bytes = round_up(self.stage_bytes, 128)
        self.ring_bytes = max(self.stages * self.slot_bytes, self.quads * QUAD_BYTES)  # It ends up with a warp's sums.
        self.maxima_at = self.warps * self.ring_bytes  # Each warp's largest magnitude in each row.
        self.shared_bytes = self.maxima_at + 4 * self.tile_m * self.warps * (self.quantizer is not None)
        self.ctas_per_sm = min(self.ctas_in_shared, 2 if self.warps <= 8 else 1)  # With two, PDL overlaps launches.
        self.register_budget = register_share(max(1, self.ctas_per_sm), self.warps)
        weights = self.strips * (self.encoding.codec.registers + 4)
        self.fewest_registers = 4 * (self.quads + self.token_octets) + weights + 32

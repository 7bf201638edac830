"""The shared memory and registers of the `multistage` kernel."""

from qmm.backends.cute.common.variant import WarpTiled, register_share
from qmm.formats import ceil_div, round_up


class Multistage(WarpTiled):
    name = "multistage"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tile_warps(ceil_div(self.tile_m, 64))  # Warps along the tokens dequantize the same weights, so are few.
        self.slot_bytes = round_up(self.stage_bytes, 128)
        self.stages_per_round, self.tables_at = self.round_k // self.tile_k, self.stages * self.slot_bytes
        self.shared_bytes = self.tables_at + self.table_bytes
        self.promotes |= self.operand == "fp8"  # Ada sums FP8 in as few bits as Hopper does.
        acc = self.acc_registers * (1 + self.promotes)
        self.preloads_epilogue = acc <= 32
        weights = 2 * self.encoding.codec.registers + max(2, self.encoding.record_bytes // 32)
        weights = self.strip_registers if self.act_quantized else weights
        tokens = (6 if self.act_group_scales else 4) * self.warp_octets
        self.fewest_registers = acc + tokens + self.warp_strips * weights + 40
        finds_experts = 16 if self.grouped and self.act_quantized else 0
        self.ctas_per_sm = 2 if self.fewest_registers + finds_experts <= register_share(2, self.warps) else 1
        self.register_budget = register_share(self.ctas_per_sm, self.warps)

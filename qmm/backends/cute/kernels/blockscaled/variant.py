"""The instruction, shared memory and registers of the `blockscaled` kernel."""

from qmm.backends.cute.common.variant import RESERVED_SHARED_BYTES, STEP_BYTES, WarpTiled, register_share
from qmm.formats import FORMATS, ceil_div, round_up
from qmm.layouts.groups import TILE_K

SCALE_TILE_TOKENS = 128
_SM_SHARED_BYTES = 102_400


class BlockScaled(WarpTiled):
    name = "blockscaled"

    def _token_scale_bytes(self) -> int:
        act = FORMATS[self.operand]
        self.scale_type = "e4m3" if act.scale == "e4m3" else "e8m0"
        self.scale_k = (16 if self.scale_type == "e4m3" else 32) * (1 + self.sparse)
        self.word_k = min(4 * self.scale_k, TILE_K)  # The columns that one word of scales covers.
        self.scale_tile_bytes = 0 if act.scale == "float" else 512 * TILE_K // self.word_k  # 128 tokens by a K tile.
        byte_scales = self.k_tiles * ceil_div(self.tile_m, SCALE_TILE_TOKENS) * self.scale_tile_bytes
        return super()._token_scale_bytes() + byte_scales

    def __post_init__(self) -> None:
        super().__post_init__()
        weight, act = self.encoding.kind.element, FORMATS[self.operand]
        self.step_k = 8 * STEP_BYTES // self.operand_bits
        self.steps_per_stage = self.tile_k // self.step_k
        self.mma_k = self.step_k * (1 + self.sparse)  # A sparse MMA spans two k-steps, each with half of the tokens.
        kind = "mxf8f6f4" if self.operand_bits == 8 else "mxf4nvf4" if self.scale_type == "e4m3" else "mxf4"
        self.instruction = (
            f"m16n8k{self.mma_k}.row.col.kind::{kind}.block_scale.scale_vec::{self.mma_k // self.scale_k}X"
            f".f32.{weight.name}.{act.element.name}.f32.u{self.scale_type}"
        )
        self.pads_fp4 = weight.bits == 4 and self.operand_bits == 8  # Each code then gets a byte of the MMA.
        # Whether each K tile's sum is multiplied by float scales.
        self.promotes = act.scale == "float" and (self.act_group_scales or self.encoding.scale_dtype is not None)

        # Two groups of consumers play ping-pong. A warp has four strips if it can, whose outputs are a whole line.
        groups = 2 if self.tile_m == self.tile_n == 128 and not self.promotes else 1
        self._tile_warps(max(1, min(self.tile_m // 32, 4 * self.warps // groups // self.strips)), groups)
        self.persistent, self.tma_boxes = True, [(self.tile_m, self.row_bytes)] * (not self.gathers)
        # A stage's two barriers follow it, and the next stage starts where the swizzle repeats.
        self.stage_step = round_up(self.stage_bytes + 16, 8 * self.panel_bytes)
        self.barrier_step, self.empty_offset = 1, 8
        self.shared_bytes = self.stages * self.stage_step

        self.donates_registers = self.warps == 8  # The producer is then a warpgroup, which can give its registers away.
        self.threads += 128 if self.donates_registers else 32
        two_fit = 2 * (self.shared_bytes + RESERVED_SHARED_BYTES) <= _SM_SHARED_BYTES
        self.ctas_per_sm = 2 if two_fit and not self.donates_registers else 1
        self.producer_registers = 40 if self.grouped else 24
        donated, shared = 252 - self.producer_registers // 2, register_share(self.ctas_per_sm, self.warps + 1)
        self.register_budget = donated if self.donates_registers else shared
        acc = self.acc_registers * (1 + self.promotes)
        self.fewest_registers = acc + (12 if self.sparse else 10) * self.warp_strips + 5 * self.warp_octets + 24
        self.preloads_epilogue = acc <= 64
        # The other group starts during a tile's last MMAs, except that ptxas would spill FP6 in short stages.
        self.passes_turn_early = weight.bits != 6 or self.tile_k >= TILE_K

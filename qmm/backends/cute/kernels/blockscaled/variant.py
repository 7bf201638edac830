"""The instruction, shared memory and registers of the `blockscaled` kernel."""

from qmm.backends.cute.common.variant import RESERVED_SHARED_BYTES, WarpTiled, register_share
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
        if self.operand != "int8":
            kind = "mxf8f6f4" if self.operand_bits == 8 else "mxf4nvf4" if self.scale_type == "e4m3" else "mxf4"
            self.instruction = (
                f"m16n8k{self.mma_k}.row.col.kind::{kind}.block_scale.scale_vec::{self.mma_k // self.scale_k}X"
                f".f32.{'e4m3' if weight.is_integer else weight.name}.{act.element.name}.f32.u{self.scale_type}"
            )

        # Two groups of consumers play ping-pong. A warp has four strips if it can, whose outputs are a whole line.
        # But warps along the tokens would each widen the same integers, so those get more tokens instead.
        decodes = self.widens and weight.is_integer
        groups = 2 if self.tile_m == self.tile_n == 128 and not self.promotes and not decodes else 1
        token_warps = min(self.tile_m // (64 if decodes else 32), 4 * self.warps // groups // self.strips)
        self._tile_warps(max(1, token_warps), groups)
        self.persistent, self.tma_boxes = True, [(self.tile_m, self.row_bytes)] * (not self.gathers)
        # A stage's two barriers follow it, and the next stage starts where the swizzle repeats.
        self.stage_step = round_up(self.stage_bytes + 16, 8 * self.panel_bytes)
        self.barrier_step, self.empty_offset = 1, 8
        self.tables_at = self.stages * self.stage_step
        self.shared_bytes = self.tables_at + self.table_bytes

        self.donates_registers = self.warps == 8  # The producer is then a warpgroup, which can give its registers away.
        self.threads += 128 if self.donates_registers else 32
        two_fit = 2 * (self.shared_bytes + RESERVED_SHARED_BYTES) <= _SM_SHARED_BYTES
        self.ctas_per_sm = 2 if two_fit and not self.donates_registers else 1
        self.producer_registers = 40 if self.grouped else 24
        donated, shared = 252 - self.producer_registers // 2, register_share(self.ctas_per_sm, self.warps + 1)
        self.register_budget = donated if self.donates_registers else shared
        acc = self.acc_registers * (1 + self.promotes)
        self.fewest_registers = acc + self.strip_registers * self.warp_strips + 5 * self.warp_octets + 24
        self.preloads_epilogue = acc <= 64
        # The other group starts during a tile's last MMAs, except that ptxas would spill FP6 in short stages.
        self.passes_turn_early = weight.bits != 6 or self.tile_k >= TILE_K

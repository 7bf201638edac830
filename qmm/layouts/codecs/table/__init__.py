"""`int4_fp8`: a word for each k-step, with a half for each row. A half selects from that row's look-up table (LUT)."""

from qmm.layouts.codecs.codec import BY_ROW, Codec

CODEC = Codec("table", BY_ROW, registers=4, dequant_instructions=34)
TABLES, TABLE_BYTES = 128, 16  # There is a table of weights for each scale.

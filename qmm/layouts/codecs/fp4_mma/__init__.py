"""FP4 in the registers of a block-scaled MMA: a word for each 32 columns and row.

A dense word lies within one run of 16 columns, so it has the codes of two neighbouring `t`, a nibble of each byte each.
"""

from qmm.layouts.codecs.codec import Codec

DENSE = Codec("fp4_mma", "g step0 t1 step1 row odd upper t0", registers=8, dequant_instructions=13)
SPARSE = Codec("fp4_mma", "g step0 upper step1 row t1 t0 odd", registers=8, dequant_instructions=13)

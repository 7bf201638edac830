"""`int4`: a word for each k-step, with a nibble of each half for each register."""

from qmm.layouts.codecs.codec import Codec

CODEC = Codec("nibble", "g t1 t0 step1 step0 odd upper row", registers=4, dequant_instructions=9)

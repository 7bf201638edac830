"""A folder for each way to pack codes: the packing in `__init__`, and its decoders in `cute.py` and `triton.py`."""

from qmm.elements import E2M1
from qmm.formats import Format
from qmm.layouts.codecs import byte, e2m1, fp4_mma, nibble, six_bit, table
from qmm.layouts.codecs.codec import Codec


def of(kind: Format, block_scaled: bool, sparse: bool) -> Codec:
    """The codec of a weight's codes."""
    if kind.element == E2M1:
        return fp4_mma.SPARSE if sparse else fp4_mma.DENSE if block_scaled else e2m1.CODEC
    if kind.rounded_to is not None:
        return table.CODEC
    dense = {4: nibble.CODEC, 6: six_bit.DENSE, 8: byte.DENSE}
    codecs = {6: six_bit.SPARSE, 8: byte.SPARSE_FLOATS} if sparse and not kind.element.is_integer else dense
    if kind.element.bits not in codecs:
        raise NotImplementedError(f"{kind.name} needs a codec for {kind.element.bits} bits in {__name__}")
    return codecs[kind.element.bits]

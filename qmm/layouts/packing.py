"""`pack` and `unpack`: the layouts of this package, put together.

A stack is its experts' own tensors with a leading E. A sparse weight has one chunk of words for each K tile: the
codes that it keeps, then their metadata.
"""

import dataclasses

import torch
import torch.nn.functional as F

from qmm.errors import check_type
from qmm.formats import ceil_div, check_act, round_up
from qmm.layouts.columns import describe_index, sort_columns, sorted_spec, unsort_columns
from qmm.layouts.fragments import BLOCK_ROWS, pack_codes, unpack_codes
from qmm.layouts.groups import TILE_K, Encoding, pack_groups, record_tiles, spread, unpack_groups
from qmm.layouts.metadata import compress, expand, pack_metadata, unpack_metadata
from qmm.layouts.rows import GIVEN_PLANE, extreme_nibbles, measure, pack_rows
from qmm.tensors.chunks import stack_chunks
from qmm.tensors.packed import Packed, Scales, Spec, dtype_name
from qmm.tensors.quantized import Quantized
from qmm.tensors.sparsity import zero_points


def _extent(scale: torch.Tensor | None, rows: tuple[int, ...]) -> str | None:
    return None if scale is None else "scalar" if scale.ndim == 0 else "rows" if scale.shape == rows else "experts"


def describe(q: Quantized) -> Spec:
    return Spec(
        q.format,
        q.shape[-2],
        q.shape[-1],
        q.group_size,
        scale_dtype=None if q.scales is None else dtype_name(q.scales.dtype),
        zeros=q.zeros is not None,
        offset_dtype=None if q.offsets is None else dtype_name(q.offsets.dtype),
        global_scale=_extent(q.global_scale, q.shape[:-1]),
        group_index=describe_index(q),
        act=q.act,
        act_scale=_extent(q.act_scale, q.shape[:-1]),
        sparse=q.sparse,
        experts=q.shape[0] if len(q.shape) == 3 else None,
    )


def with_act(q: Quantized, act: str | None) -> Quantized:
    """Override `q.act`. A scale that was calibrated for another format does not carry over."""
    check_act(act)
    if act is None:
        return q
    return q._replace(act=act, act_scale=q.act_scale if q.act in (None, act) else None)


def check_pair(b_packed: Packed, scales: Scales) -> None:
    check_type("b_packed", b_packed, Packed, "the first result of qmm.pack")
    check_type("scales", scales, Scales, "the second result of qmm.pack")
    if b_packed._key != scales._key:
        difference = b_packed._spec.difference(scales._spec)
        raise ValueError(f"b_packed and scales must come from one call of qmm.pack, got {difference}")
    if b_packed.device != scales.device:
        raise ValueError(f"b_packed and scales must be on one device, got {b_packed.device} and {scales.device}")


def pack(q: Quantized, *, act: str | None = None, out: tuple[Packed, Scales] | None = None) -> tuple[Packed, Scales]:
    """Kernel-ready copies of `q`, on its device.

    `act` overrides `q.act`. `out=(b_packed, scales)` reloads a weight of the same kind and shape, at its addresses.
    """
    check_type("q", q, Quantized, "a qmm.Quantized")
    if out is not None:
        if not isinstance(out, tuple | list) or len(out) != 2:
            raise TypeError(f"out must be the pair that qmm.pack returned, got {type(out).__name__}")
        check_pair(*out)
        act = act or q.act or out[0]._spec.act
    q = with_act(q, act)
    spec = describe(q)
    if out is not None and out[0]._spec != spec:
        raise ValueError(f"q and out must be of the same kind and shape, got {spec.difference(out[0]._spec)}")

    extras = {"_act_scale": q.act_scale, "_group_index": q.group_index}
    extras = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in extras.items()
        if tensor is not None
    }
    if spec.group_index is not None:
        q, extras["_columns"] = sort_columns(q._widened(), spec)
    words, groups, rows, foldable = _pack_sorted(q, sorted_spec(spec))
    b_packed = Packed._build(_key=spec.key, _words=words)
    scales = Scales._build(_key=spec.key, _groups=groups, _rows=rows, _foldable=foldable, **extras)
    if out is None:
        return b_packed._static(), scales._static()
    with torch.inference_mode(out[0]._words.is_inference()):
        for target, source in zip(out, (b_packed, scales), strict=True):
            for name, tensor in source._tensors().items():
                getattr(target, name).copy_(tensor)
    return out[0], out[1]


def _pack_sorted(q: Quantized, spec: Spec) -> tuple[torch.Tensor, ...]:
    encoding, element, stack = Encoding.of(spec), spec.kind.element, q._experts(slice(None))
    count, blocks, tiles = spec.experts or 1, ceil_div(spec.n, BLOCK_ROWS), ceil_div(spec.k, TILE_K)
    leading = (*spec.shape[:-2], blocks)
    words = q.codes.new_empty((*leading, tiles * encoding.chunks, 4, encoding.chunk_bytes // 4), dtype=torch.int32)
    groups = q.codes.new_empty((*leading, record_tiles(spec), 4, encoding.record_bytes))
    given = stack._group_tensors()
    if stack.scales is None and stack.offsets is not None:
        given["scales"] = torch.ones_like(stack.offsets)
    measured, per_byte = [], q._codes_per_byte
    repeat = 0x11 if per_byte == 2 else 1  # which fills a byte with one code
    # Nibbles come from a loader, which wants few launches, and their temporaries are small.
    pieces = stack_chunks(count, spec.n, tiles * TILE_K, BLOCK_ROWS, meta=q.codes.is_meta, large=per_byte == 2)
    for experts, rows in pieces:
        # With each padded to whole blocks, the experts of a chunk are one matrix, whose blocks are consecutive.
        spare_rows = -(rows.stop - rows.start) % BLOCK_ROWS
        first = experts.start * blocks + rows.start // BLOCK_ROWS
        span = slice(first, (experts.stop - 1) * blocks + ceil_div(rows.stop, BLOCK_ROWS))
        sections = {
            name: _matrix(spread(values[experts].movedim(0, -1), spec, rows).movedim(-1, 0), spare_rows)
            for name, values in given.items()
            if name in encoding.sections
        }
        codes = _matrix(
            stack.codes[experts, rows], spare_rows, -spec.k % TILE_K // per_byte, repeat * element.zero_code
        )
        if "zeros" in sections:  # padding must decode to a finite value, whatever the last scale is
            codes[:, spec.k // per_byte :] = repeat * sections["zeros"][:, -1:]
            if spec.sparse:  # and follow the pattern
                codes.unflatten(0, (experts.stop - experts.start, -1))[:, rows.stop - rows.start :] = 0
        words.flatten(0, -4)[span] = _pack_words(codes, sections.get("zeros"), encoding, per_byte)
        if sections:
            groups.flatten(0, -4)[span] = pack_groups(sections, encoding)
        if "scales" in sections:
            measured.append(measure(extreme_nibbles(codes, encoding) if per_byte == 2 else codes, sections, encoding))

    channel, global_scale = q.codes.new_ones((2, *leading[:-1], blocks * BLOCK_ROWS), dtype=torch.float32)
    if q.scales is not None and encoding.scale_dtype is None:
        channel[..., : spec.n] = q.scales[..., 0]
    if q.global_scale is not None:
        global_scale[..., : spec.n] = q.global_scale
    by_row = torch.cat(measured, 1).view(2, *channel.shape) if measured else None
    return words, groups, *pack_rows(encoding, channel, global_scale, by_row)


def _matrix(stack: torch.Tensor, spare_rows: int, spare_columns: int = 0, value: int = 0) -> torch.Tensor:
    return F.pad(stack, (0, spare_columns, 0, spare_rows), value=value).flatten(0, 1).contiguous()


def _pack_words(codes: torch.Tensor, zeros: torch.Tensor | None, encoding: Encoding, per_byte: int) -> torch.Tensor:
    kind = encoding.kind
    if not encoding.sparse:
        return pack_codes(codes, kind.element, encoding.codec, per_byte)
    zero = kind.element.zero_code if zeros is None else zeros.repeat_interleave(codes.shape[1] // zeros.shape[1], 1)
    kept, nibbles = compress(codes, codes != zero, kind)
    return torch.cat((pack_codes(kept, kind.element, encoding.codec), pack_metadata(nibbles, kind)), -1)


def _unpack_words(words: torch.Tensor, zeros: torch.Tensor | None, spec: Spec) -> torch.Tensor:
    encoding, kind, words = Encoding.of(spec), spec.kind, words.flatten(0, -4)
    padded = (*spec.shape[:-2], round_up(spec.n, BLOCK_ROWS), round_up(spec.k, TILE_K))
    if spec.sparse:
        start, blank = encoding.metadata_start // 4, words.new_full(padded, kind.element.zero_code, dtype=torch.uint8)
        if zeros is not None:
            blank[..., : spec.n, : spec.k] = zero_points(zeros, spec.group_size, spec.n, spec.k, slice(0, spec.n))
        kept = unpack_codes(words[..., :start].contiguous(), kind.element, encoding.codec)
        codes = expand(kept, unpack_metadata(words[..., start:], kind), blank, kind)
    else:
        codes = unpack_codes(words, kind.element, encoding.codec)
    return codes.reshape(padded)[..., : spec.n, : spec.k].contiguous()


def unpack(b_packed: Packed, scales: Scales, codes: torch.Tensor | None = None) -> Quantized:
    """The exact inverse of `pack`. `codes` are the words, if a kernel has unpacked those already."""
    check_pair(b_packed, scales)
    spec = sorted_spec(b_packed._spec)
    fields = unpack_groups(scales._groups, spec)
    channel, global_scale = scales._rows[..., GIVEN_PLANE, : spec.n, :].clone().unbind(-1)
    if spec.scale_dtype is None:
        fields.pop("scales", None)
    elif "scales" not in fields:
        channel = channel[..., :1, None] if spec.group_size == "tensor" else channel[..., None]
        fields["scales"] = channel.to(getattr(torch, spec.scale_dtype)).contiguous()
    if spec.global_scale == "scalar":
        fields["global_scale"] = global_scale.flatten()[0].clone()
    elif spec.global_scale is not None:
        fields["global_scale"] = (global_scale if spec.global_scale == "rows" else global_scale[:, :1]).contiguous()
    if scales._act_scale is not None:
        fields["act_scale"] = scales._act_scale.clone()
    static = {"format": spec.format, "group_size": spec.group_size, "sparse": spec.sparse, "act": spec.act}
    codes = _unpack_words(b_packed._words, fields.get("zeros"), spec) if codes is None else codes
    q = Quantized._build(codes=codes, _shape=spec.shape, **fields, **static)
    if scales._columns is not None and scales._group_index is not None:
        q = unsort_columns(q, b_packed._spec, scales._columns, scales._group_index)
    return q


def take_experts(b_packed: Packed, scales: Scales, experts: slice | torch.Tensor) -> tuple[Packed, Scales]:
    """Some of a stack, by a slice or a tensor of indices."""
    words = b_packed._words[experts]
    key = dataclasses.replace(b_packed._spec, experts=len(words)).key
    own = {name: x[experts] for name, x in scales._tensors().items() if x.ndim and name != "_foldable"}
    return Packed._build(_key=key, _words=words), scales._replace(_key=key, **own)

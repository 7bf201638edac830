"""`pack` and `unpack`: the layouts of this package, put together."""

import dataclasses

import torch
import torch.nn.functional as F

from qmm.chunks import row_chunks
from qmm.errors import check_type
from qmm.formats import ceil_div, check_act, round_up
from qmm.layouts.columns import describe_index, sort_columns, sorted_spec, unsort_columns
from qmm.layouts.fragments import BLOCK_ROWS, CHUNK_K, pack_codes, unpack_codes
from qmm.layouts.groups import TILE_K, Encoding, pack_groups, record_tiles, spread, unpack_groups
from qmm.layouts.rows import GIVEN_PLANE, measure, pack_rows
from qmm.tensors.packed import Packed, Scales, Spec, dtype_name
from qmm.tensors.quantized import Quantized


def describe(q: Quantized) -> Spec:
    return Spec(
        q.format,
        q.shape[0],
        q.shape[1],
        q.group_size,
        scale_dtype=None if q.scales is None else dtype_name(q.scales.dtype),
        zeros=q.zeros is not None,
        offset_dtype=None if q.offsets is None else dtype_name(q.offsets.dtype),
        global_scale=None if q.global_scale is None else "rows" if q.global_scale.ndim else "scalar",
        group_index=describe_index(q),
        act=q.act,
        act_scale=q.act_scale is not None,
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
        difference = _difference(b_packed._spec, scales._spec)
        raise ValueError(f"b_packed and scales must come from one call of qmm.pack, got {difference}")
    if b_packed.device != scales.device:
        raise ValueError(f"b_packed and scales must be on one device, got {b_packed.device} and {scales.device}")


def _difference(first: Spec, second: Spec) -> str:
    one, other = dataclasses.asdict(first), dataclasses.asdict(second)
    return ", ".join(f"{name} {one[name]!r} and {other[name]!r}" for name in one if one[name] != other[name])


def pack(q: Quantized, *, act: str | None = None, out: tuple[Packed, Scales] | None = None) -> tuple[Packed, Scales]:
    """Kernel-ready copies of `q`, on its device.

    `act` overrides `q.act`. `out=(b_packed, scales)` reloads a weight of the same kind and shape, at its addresses.
    """
    check_type("q", q, Quantized, "a qmm.Quantized")
    q._refuse_stack("pack")
    if out is not None:
        if not isinstance(out, tuple | list) or len(out) != 2:
            raise TypeError(f"out must be the pair that qmm.pack returned, got {type(out).__name__}")
        check_pair(*out)
        act = act or q.act or out[0]._spec.act
    q = with_act(q, act)
    spec = describe(q)
    if out is not None and out[0]._spec != spec:
        raise ValueError(f"q and out must be of the same kind and shape, got {_difference(spec, out[0]._spec)}")

    extras = {"_act_scale": q.act_scale, "_group_index": q.group_index}
    extras = {name: tensor.clone() for name, tensor in extras.items() if tensor is not None}
    if spec.group_index is not None:
        q, extras["_columns"] = sort_columns(q, spec)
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
    encoding, element = Encoding.of(spec), spec.kind.element
    blocks, padded_k = ceil_div(spec.n, BLOCK_ROWS), round_up(spec.k, TILE_K)
    words = q.codes.new_empty((blocks, padded_k // CHUNK_K, 4, encoding.chunk_bytes // 4), dtype=torch.int32)
    groups = q.codes.new_empty((blocks, record_tiles(spec), 4, encoding.record_bytes))
    given = {"scales": q.scales, "offsets": q.offsets, "zeros": q.zeros}
    if q.scales is None and q.offsets is not None:
        given["scales"] = torch.ones_like(q.offsets)
    measured = []
    for rows in row_chunks(spec.n, padded_k, BLOCK_ROWS, meta=q.codes.is_meta):
        count = rows.stop - rows.start
        spare_rows, span = -count % BLOCK_ROWS, slice(rows.start // BLOCK_ROWS, ceil_div(rows.stop, BLOCK_ROWS))
        sections = {
            name: F.pad(spread(values, spec, rows), (0, 0, 0, spare_rows))
            for name, values in given.items()
            if values is not None and name in encoding.sections
        }
        codes = F.pad(q.codes[rows], (0, padded_k - spec.k, 0, spare_rows), value=element.zero_code).contiguous()
        if "zeros" in sections:  # padding must decode to a finite value, whatever the last scale is
            codes[:, spec.k :] = sections["zeros"][:, -1:]
        words[span] = pack_codes(codes, spec.kind, encoding.block_scaled)
        if sections:
            groups[span] = pack_groups(sections, encoding)
        if "scales" in sections:
            measured.append(measure(codes, sections, encoding))

    channel, global_scale = q.codes.new_ones((2, blocks * BLOCK_ROWS), dtype=torch.float32)
    if q.scales is not None and encoding.scale_dtype is None:
        channel[: spec.n] = q.scales[:, 0]
    if q.global_scale is not None:
        global_scale[: spec.n] = q.global_scale
    return words, groups, *pack_rows(encoding, channel, global_scale, torch.cat(measured, 1) if measured else None)


def unpack(b_packed: Packed, scales: Scales) -> Quantized:
    """The exact inverse of `pack`."""
    check_pair(b_packed, scales)
    spec = sorted_spec(b_packed._spec)
    fields = unpack_groups(scales._groups, spec)
    channel, global_scale = scales._rows[GIVEN_PLANE, : spec.n].clone().unbind(1)
    if spec.scale_dtype is None:
        fields.pop("scales", None)
    elif "scales" not in fields:
        channel = channel[:1, None] if spec.group_size == "tensor" else channel[:, None]
        fields["scales"] = channel.to(getattr(torch, spec.scale_dtype)).contiguous()
    if spec.global_scale is not None:
        fields["global_scale"] = global_scale.contiguous() if spec.global_scale == "rows" else global_scale[0].clone()
    if scales._act_scale is not None:
        fields["act_scale"] = scales._act_scale.clone()
    codes = unpack_codes(b_packed._words, spec.kind, Encoding.of(spec).block_scaled)[: spec.n, : spec.k].contiguous()
    static = {"format": spec.format, "group_size": spec.group_size, "act": spec.act, "_shape": (spec.n, spec.k)}
    q = Quantized._build(codes=codes, **fields, **static)
    if scales._columns is not None and scales._group_index is not None:
        q = unsort_columns(q, b_packed._spec, scales._columns, scales._group_index)
    return q

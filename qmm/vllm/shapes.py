"""The weights that vLLM makes of a checkpoint's linear layers, worked out from their names without vLLM."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from qmm.backends.base import Target
from qmm.checkpoints.tools.common import Scheme
from qmm.tensors.packed import Spec, dtype_name
from qmm.vllm.storage import FUSED, Shard, Storage, served_act, served_scale_dtype

_SPLIT_ALONG_K = ("o_proj", "down_proj", "out_proj", "dense", "dense_4h_to_h", "c_proj", "fc2", "wo", "w2")
_REPLICATED = ("fused_qkv_a_proj", "q_a_proj", "kv_a_proj_with_mqa")


def served_specs(
    specs: Mapping[str, Spec],
    config: Mapping[str, Any],
    ranks: int,
    dtype: torch.dtype,
    target: Target,
    is_native: bool,
) -> Iterator[Spec]:
    """One rank's weights, from each layer's as the checkpoint has it. Experts are left out, since they stay vLLM's."""
    config = config.get("text_config") or config
    kv_heads = config.get("num_key_value_heads") or ranks
    for name, parts in _fused({name: x for name, x in specs.items() if "experts" not in name.split(".")}).items():
        spec, role = next(iter(parts.values())), name.rpartition(".")[2]
        k_ranks, n_ranks = (ranks, 1) if role in _SPLIT_ALONG_K else (1, 1 if role in _REPLICATED else ranks)
        # With more ranks than KV heads, each rank has a copy of one head.
        shares = {part: min(n_ranks, kv_heads) if part.endswith((".k_proj", ".v_proj")) else n_ranks for part in parts}
        if spec.k % k_ranks or any(x.n % shares[part] for part, x in parts.items()):
            raise ValueError(f"--tp must divide the features of {name}, got {ranks}")
        shard = Shard(tuple(x.n // shares[part] for part, x in parts.items()), range(spec.k // k_ranks), spec.k, dtype)
        group = Storage(Scheme(spec.format, spec.group_size), reordered=spec.group_index is not None).shard_group(shard)
        changes: dict[str, Any] = {"n": shard.n, "k": shard.k, "group_size": group, "act": served_act(spec.act, target)}
        if spec.group_index is not None and k_ranks > 1:
            changes["group_index"] = "uneven"
        if not is_native:
            changes["sparse"] = False
            if spec.kind.scale == "float":
                changes["scale_dtype"] = dtype_name(served_scale_dtype(spec.format, spec.group_size, dtype))
        yield dataclasses.replace(spec, **changes)


def _fused(specs: Mapping[str, Spec]) -> dict[str, dict[str, Spec]]:
    """The parts of each of vLLM's layers, by its name."""
    layers: dict[str, dict[str, Spec]] = {}
    for name, spec in specs.items():
        parent, dot, role = name.rpartition(".")
        for fused, roles in FUSED.items():
            if role in roles and all(parent + dot + other in specs for other in roles):
                role = fused
        layers.setdefault(parent + dot + role, {})[name] = spec
    return layers

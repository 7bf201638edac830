"""The weights that vLLM makes of a checkpoint's layers, worked out from their names without vLLM."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from qmm.backends.base import Target
from qmm.checkpoints.tools.common import Scheme
from qmm.epilogue import ACTIVATIONS, PLAIN, Epilogue
from qmm.errors import UnsupportedError
from qmm.formats import BLOCK, ceil_div
from qmm.tensors.packed import Spec, dtype_name
from qmm.vllm.mixture import GPT_OSS, Mixture
from qmm.vllm.storage import FUSED, Shard, Storage, served_act, served_scale_dtype

SWIGLU = Epilogue("silu", gated=True)
_SPLIT_ALONG_K = ("o_proj", "down_proj", "out_proj", "dense", "dense_4h_to_h", "c_proj", "fc2", "wo", "w2")
_REPLICATED = ("fused_qkv_a_proj", "q_a_proj", "kv_a_proj_with_mqa")
_EXPERT = re.compile(r"(.*\bexperts)\.(?:\d+\.)?(\w+)")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_top_k", "moe_k")
_ACTIVATION = ("mlp_hidden_act", "hidden_activation", "hidden_act")


@dataclass(frozen=True)
class Served:
    """A checkpoint on `ranks` ranks."""

    specs: Mapping[str, Spec]  # of each layer, as the checkpoint has it
    config: Mapping[str, Any]
    is_native: bool
    dtype: torch.dtype
    target: Target
    ranks: int = 1
    expert_parallel: bool = False

    def _setting(self, *keys: str) -> Any:
        config = self.config.get("text_config") or self.config
        return next((config[key] for key in keys if config.get(key)), None)

    def linear_layers(self) -> Iterator[tuple[Spec, Epilogue]]:
        """One rank's weights. An MLP's first comes also with its SwiGLU, which the engine may or may not fuse."""
        ranks, kv_heads = self.ranks, self._setting("num_key_value_heads") or self.ranks
        for name, parts in _fused(
            {name: x for name, x in self.specs.items() if "experts" not in name.split(".")}
        ).items():
            spec, role = next(iter(parts.values())), name.rpartition(".")[2]
            k_ranks, n_ranks = (ranks, 1) if role in _SPLIT_ALONG_K else (1, 1 if role in _REPLICATED else ranks)
            # With more ranks than KV heads, each rank has a copy of one head.
            shares = {x: min(n_ranks, kv_heads) if x.endswith((".k_proj", ".v_proj")) else n_ranks for x in parts}
            if spec.k % k_ranks or any(x.n % shares[part] for part, x in parts.items()):
                raise ValueError(f"--tp must divide the features of {name}, got {ranks}")
            widths = tuple(x.n // shares[part] for part, x in parts.items())
            spec = self._on_rank(spec, Shard(widths, range(spec.k // k_ranks), spec.k, self.dtype))
            yield spec, PLAIN
            if role == "gate_up_proj" and self._setting(*_ACTIVATION) in ("silu", None) and spec.group_size != BLOCK:
                yield spec, SWIGLU

    def expert_layers(self) -> Iterator[tuple[Spec, Spec, Mixture]]:
        """The two stacks of each layer that qmm takes, on the first rank and on the last, which may have less."""
        layers: dict[str, dict[str, list[Spec]]] = defaultdict(lambda: defaultdict(list))
        for name, spec in self.specs.items():
            if not self.is_native and (match := _EXPERT.fullmatch(name)):
                layers[match[1]][match[2]].append(spec)
        for name, roles in layers.items():
            downs = next((roles.pop(role) for role in _SPLIT_ALONG_K if role in roles), None)
            if downs and roles:
                gated = sum(specs[0].n for specs in roles.values()) > downs[0].k
                for mixture in self._mixtures(name, downs[0], downs[0].experts or len(downs), gated):
                    try:
                        first, second = (self._on_rank(downs[0], shard) for shard in mixture.shards())
                    except UnsupportedError:  # The split cuts through scales, so the plugin leaves the layer too.
                        continue
                    if mixture.has_halves and first.group_size == BLOCK:
                        first = dataclasses.replace(first, group_size=BLOCK[1])
                    yield first, second, mixture

    def gating(self, gated: bool) -> tuple[Epilogue, int] | None:
        """The experts' epilogue and `top_k`, unless the config has unusual names for them."""
        activation, top_k = str(self._setting(*_ACTIVATION)).replace("_pytorch", ""), self._setting(*_TOP_K)
        if activation not in ACTIVATIONS or type(top_k) is not int:
            return None
        epilogue = Epilogue(activation, gated=gated, limit=self._setting("swiglu_limit") if gated else None)
        return GPT_OSS if self._setting("model_type") == "gpt_oss" else epilogue, top_k

    def _mixtures(self, name: str, down: Spec, count: int, gated: bool) -> Iterator[Mixture]:
        """None if the layer is left to vLLM."""
        ranks, owners = (1, self.ranks) if self.expert_parallel else (self.ranks, 1)
        if down.k % ranks or count < owners:
            raise ValueError(f"--tp must divide the features of {name}, or share out its experts, got {self.ranks}")
        if (gating := self.gating(gated)) is None or down.group_index:
            return
        epilogue, top_k = gating
        for rank, own in {(0, ceil_div(count, owners)), (ranks - 1, count // owners)}:
            mixture = Mixture(range(own), down.n, down.k, rank, ranks, top_k, epilogue, self.dtype)
            if mixture.columns(ranks - 1):
                yield mixture

    def _on_rank(self, spec: Spec, shard: Shard) -> Spec:
        group = Storage(Scheme(spec.format, spec.group_size), reordered=spec.group_index is not None).shard_group(shard)
        changes: dict[str, Any] = {"n": shard.n // (shard.experts or 1), "k": shard.k, "experts": shard.experts}
        changes |= {"group_size": group, "act": served_act(spec.act, self.target)}
        changes["global_scale"] = spec.global_scale and "rows"
        changes["act_scale"] = changes["act"] and spec.act_scale and "scalar"
        if spec.group_index is not None and shard.k < shard.full_k:
            changes["group_index"] = "uneven"
        if not self.is_native:
            changes["sparse"] = False
            if spec.kind.scale == "float":
                changes["scale_dtype"] = dtype_name(served_scale_dtype(spec.format, spec.group_size, self.dtype))
        return dataclasses.replace(spec, **changes)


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

"""A vLLM plugin that runs PyPI's CUDA wheel on a CPU, by supplying in torch the C++ operators that the wheel lacks."""

import functools

import torch


def platform():
    return "vllm.platforms.cpu.CpuPlatform"


def _requests(starts):
    return enumerate(map(slice, starts[:-1].tolist(), starts[1:].tolist()))


def _map_slots(starts, positions, block_table, slots, block_size):
    for request, rows in _requests(starts):
        slots[rows] = block_size * block_table[request, positions[rows] // block_size] + positions[rows] % block_size


def _write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, block size, head size]."""
    blocks, places = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[blocks, :, places], value_cache[blocks, :, places] = key[: len(slots)], value[: len(slots)]


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    assert options["causal"] and options["sliding_window"] in (-1, (-1, -1)) and not options["softcap"]
    for request, rows in _requests(query_start_loc):
        length, count = int(seq_lens[request]), rows.stop - rows.start
        blocks = block_table[request, : -(-length // key_cache.shape[2])]
        keys, values = (x[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float() for x in (key_cache, value_cache))
        visible = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        output[rows] = torch.nn.functional.scaled_dot_product_attention(
            query[rows].transpose(0, 1).float(), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def _route(weights, ids, _, logits, renormalize=False, *rest, **options):
    weights[:], ids[:] = logits.float().softmax(-1).topk(ids.shape[1])
    weights /= weights.sum(-1, keepdim=True) if renormalize else 1


def _no_kernel(*arguments, **keywords):
    return None, None


def _nothing(*arguments, **keywords):
    return None


@functools.cache
def supply_operators():
    from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, fp8, modelopt, moe_wna16
    from vllm.v1.attention.backends.cpu_attn import ops

    torch.ops._C.init_cpu_memory_env = _nothing
    torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots
    torch.ops._C.silu_and_mul = None  # which a constructor looks up, and `custom_ops=["none"]` never calls
    # vLLM 0.26 has no CPU kernel for these, and wants one before it says how a layer is stored.
    modelopt.init_nvfp4_linear_kernel = modelopt.init_mxfp8_linear_kernel = modelopt.MarlinNvFp4LinearKernel = _nothing
    auto_gptq.verify_marlin_supported = _nothing  # On a CPU it refuses 8 bits, which a GPU takes.
    for module in (auto_awq, auto_gptq, fp8, modelopt, moe_wna16):  # Likewise for experts, in both releases.
        vars(module).update({name: _no_kernel for name in vars(module) if name.endswith("_moe_backend")})
    ops.topk_softmax = _route
    ops.cpu_attn_get_scheduler_metadata = _nothing
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = _write_cache, _attend

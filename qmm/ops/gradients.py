"""The gradients of a product, from shapes that do not depend on the routing, so that nothing waits for it."""

import torch

from qmm.backends import dequantize
from qmm.backends.triton import weights
from qmm.ops.operands import aligned_rows
from qmm.ops.weights import has_kernels
from qmm.tensors.packed import Packed, Scales
from qmm.tensors.routing import row_bounds, row_experts

_MOST_FUSED_ROWS = 512  # Beyond this, an H100 is faster to dequantize a dense weight and then call cuBLAS.


def of_input(
    grad: torch.Tensor, ends: torch.Tensor | None, b_packed: Packed, scales: Scales, backend: str | None
) -> torch.Tensor:
    """`grad @ w` in `grad`'s dtype. With `ends`, each row takes its expert's weight."""
    (*stack, n, k), m = b_packed._spec.shape, grad.shape[:-1].numel()
    if m == 0:
        return grad.new_empty((*grad.shape[:-1], k))
    if stack and ends is None:
        ends = torch.arange(1, stack[0] + 1, dtype=torch.int32, device=grad.device) * grad.shape[1]
    rows, by_kernel = grad.reshape(m, n), has_kernels(grad.device, backend)
    is_bf16 = grad.dtype == torch.bfloat16
    # fp16 cannot hold every weight, so it is not dequantized to that.
    if by_kernel and (grad.dtype == torch.float16 or (is_bf16 and (stack or m <= _MOST_FUSED_ROWS))):
        y = weights.gradient(*aligned_rows(rows, m, n), ends if ends is None else ends.contiguous(), b_packed, scales)
    else:
        y = dequantize.product(rows if is_bf16 else rows.float(), ends, b_packed, scales, False, by_kernel)
    if scales._columns is not None:
        places = scales._columns.argsort()[..., :k]
        places = places if ends is None else places[row_experts(ends, m).clamp_max_(len(ends) - 1)]
        y = y.gather(1, places.expand(m, k))
    return y.to(grad.dtype).contiguous().view(*grad.shape[:-1], k)


def of_grouped_bias(grad: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Each expert's sum in fp32. `index_add_` would use atomics, and so not repeat its bits."""
    return torch.segment_reduce(grad.float(), "sum", offsets=row_bounds(ends, grad.shape[0]), unsafe=True, initial=0)

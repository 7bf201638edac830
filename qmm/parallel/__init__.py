"""Tensor parallelism: shards of a quantized weight, and layers that multiply them on `torch.distributed`."""

from qmm.parallel.linears import ColumnParallelLinear, RowParallelLinear
from qmm.parallel.shards import shard

__all__ = ["ColumnParallelLinear", "RowParallelLinear", "shard"]

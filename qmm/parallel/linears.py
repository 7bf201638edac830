"""Linear layers whose weight is split over the ranks of a process group."""

import copy
from typing import Any, Self

import torch
import torch.distributed as dist

from qmm.api import matmul
from qmm.errors import FLOAT_DTYPES, check_choice, check_tensor
from qmm.nn.linear import Linear, check_weight
from qmm.nn.packed_module import autocast_input
from qmm.parallel import collectives
from qmm.parallel.shards import shard
from qmm.tensors.quantized import Quantized


class _Parallel(torch.nn.Module):
    """Not a `Linear` itself, or an adapter would wrap it as if it were a whole layer."""

    def __init__(self, local: Linear, process_group: Any) -> None:
        super().__init__()
        self.local, self.process_group = local, process_group

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.process_group)] = self.process_group  # a connection is shared, not copied
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def _place(process_group: Any) -> tuple[int, int]:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("a parallel layer needs a process group, got none; call torch.distributed.init_process_group")
    if (rank := dist.get_rank(process_group)) < 0:
        raise ValueError(f"process_group must include this process, got one without rank {dist.get_rank()}")
    return rank, dist.get_world_size(process_group)


class ColumnParallelLinear(_Parallel):
    """Each rank has the whole input and computes its part of the output features, as `local`.

    `q` and `bias` are the whole layer's. With `gather_output`, every rank returns all the features.
    """

    def __init__(
        self,
        q: Quantized,
        bias: torch.Tensor | None = None,
        *,
        process_group: "dist.ProcessGroup | None" = None,
        gather_output: bool = False,
    ) -> None:
        check_weight(q, bias)
        check_choice("gather_output", gather_output, (False, True))
        rank, world_size = _place(process_group)
        part = shard(q, 0, rank, world_size)
        if bias is not None:
            trains = bias.requires_grad or not isinstance(bias, torch.nn.Parameter)
            bias = torch.nn.Parameter(bias.detach().chunk(world_size)[rank].clone(), trains)
        super().__init__(Linear(part, bias), process_group)
        self.gather_output = gather_output

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.local(collectives.replicated(x, self.process_group))
        return collectives.gathered(y, self.process_group) if self.gather_output else y


class RowParallelLinear(_Parallel):
    """Each rank multiplies its part of the input features, as `local`, and every rank returns the sum.

    `q` and `bias` are the whole layer's. With `split_input`, every rank is given all the features.
    """

    def __init__(
        self,
        q: Quantized,
        bias: torch.Tensor | None = None,
        *,
        process_group: "dist.ProcessGroup | None" = None,
        split_input: bool = False,
    ) -> None:
        check_weight(q, bias)
        check_choice("split_input", split_input, (False, True))
        super().__init__(Linear(shard(q, 1, *_place(process_group)), bias), process_group)
        self.split_input, self._width = split_input, q.shape[1]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = autocast_input(check_tensor("x", x, FLOAT_DTYPES))
        if self.split_input:
            if x.shape[-1:] != (self._width,):
                raise ValueError(f"x must have shape [..., {self._width}] with split_input, got {list(x.shape)}")
            x = collectives.split(x, self.process_group)
        # Partial sums may be far larger than their total, so they are never rounded to 16 bits.
        y = collectives.summed(matmul(x, *self.local._packed(), out_dtype=torch.float32), self.process_group)
        return (y if self.local.bias is None else y + self.local.bias).to(x.dtype)

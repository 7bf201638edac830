"""One rank's part of a layer of experts, and how vLLM shares such a layer out. Nothing here imports vLLM."""

from dataclasses import dataclass

import torch

from qmm.epilogue import Epilogue
from qmm.formats import round_up
from qmm.vllm.storage import Shard

GPT_OSS = Epilogue("gpt_oss", gated=True, limit=7.0)
_MX_GROUP = 32


@dataclass(frozen=True)
class Mixture:
    experts: range  # the ids of those on this rank
    hidden: int
    inner: int  # over all ranks
    rank: int  # among those that split each expert
    ranks: int
    top_k: int
    epilogue: Epilogue
    dtype: torch.dtype

    @property
    def is_gpt_oss(self) -> bool:
        """Its checkpoint has whole stacks, with biases, in which gate and up already alternate."""
        return self.epilogue == GPT_OSS

    @property
    def has_halves(self) -> bool:
        """Whether gate and up are loaded apart."""
        return self.epilogue.gated and not self.is_gpt_oss

    def columns(self, rank: int) -> range:
        """A rank's inner features. gpt-oss deals them out in whole groups, so that the last rank may have fewer."""
        step = round_up(self.inner // self.ranks, _MX_GROUP if self.is_gpt_oss else 1)
        return range(self.inner)[rank * step : (rank + 1) * step]

    def shards(self) -> tuple[Shard, Shard]:
        """Of the first projection, and of the second."""
        count, columns = len(self.experts), self.columns(self.rank)
        widths = (len(columns),) * count * (1 + self.epilogue.gated)
        first = Shard(widths, range(self.hidden), self.hidden, self.dtype, count)
        return first, Shard((self.hidden,) * count, columns, self.inner, self.dtype, count)

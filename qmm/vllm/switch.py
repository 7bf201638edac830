"""What `--quantization qmm` selects.

The model keeps "qmm" as its quantization. That reaches every worker with the rest of vLLM's config, and is part of the
key of vLLM's compile cache, so a stock run and a qmm run never share a graph.
"""

from typing import Any

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from qmm.errors import UnsupportedError

NAME = "qmm"
RELEASES = ("0.26", "0.36")


def _check_release() -> None:
    if ".".join(vllm.__version__.split(".")[:2]) not in RELEASES:
        raise UnsupportedError(
            f"--quantization qmm needs vLLM {' or '.join(RELEASES)}, got {vllm.__version__}; "
            "install one of those, or a qmm that knows this one"
        )


class Switch(QuantizationConfig):  # type: ignore[misc]
    """Every vLLM run imports this class, so it uses only vLLM's documented interface until it has been chosen."""

    def __new__(cls, *arguments: Any) -> Any:
        if cls is Switch:  # vLLM builds it bare for a checkpoint that has no quantization config
            raise ValueError(
                "--quantization qmm needs a checkpoint with a quantization_config in its config.json, got none; "
                "`qmm quantize` makes one from float weights"
            )
        return super().__new__(cls)

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None) -> Any:
        if user_quant != NAME:
            return None
        _check_release()
        from qmm.vllm import foreign

        return NAME if hf_quant_cfg["quant_method"] == NAME else foreign.method_to_use(hf_quant_cfg, hf_config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        _check_release()
        from qmm.vllm import foreign, native

        return native.NativeConfig() if config["quant_method"] == NAME else foreign.adopted_config(config)

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

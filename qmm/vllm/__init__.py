"""The plugin behind `vllm serve MODEL --quantization qmm`. vLLM finds it by its entry point; nothing here is public."""


def register() -> None:
    """vLLM calls this in each of its processes. It adds the name "qmm", and does no more until that is asked for."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from qmm.vllm.switch import NAME, Switch

    register_quantization_config(NAME)(Switch)

"""Quantize a chat model while it loads, save it, load it again, and ask it a question."""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qmm import QmmConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder or a Hub name (default: %(default)s)")
    parser.add_argument("--format", default="nvfp4", help="default: %(default)s")
    parser.add_argument("--method", default="search", help="default: %(default)s")
    parser.add_argument("--prompt", default="What is the capital of France?", help="default: %(default)s")
    arguments = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    config = QmmConfig(arguments.format, method=arguments.method)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16, quantization_config=config)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        print(f"Saved {sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6:.0f} MB.")
        model = AutoModelForCausalLM.from_pretrained(folder).to(device)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    chat = [{"role": "user", "content": arguments.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    print(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()

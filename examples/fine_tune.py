"""Fine-tune a quantized chat model with LoRA, save the adapter, and load it onto the model again."""

import argparse
import tempfile
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qmm import QmmConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "Name my cat.", "Nibbles"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder or a Hub name (default: %(default)s)")
    parser.add_argument("--format", default="nvfp4", help="default: %(default)s")
    parser.add_argument("--method", default="search", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=10, help="default: %(default)s")
    arguments = parser.parse_args(argv)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

    config = QmmConfig(arguments.format, method=arguments.method)
    base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, quantization_config=config).to(device)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model: Any = peft.get_peft_model(peft.prepare_model_for_kbit_training(base), lora).train()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids.to(device)
    answer = tokenizer(ANSWER + tokenizer.eos_token, return_tensors="pt").input_ids.to(device)
    tokens, labels = torch.cat((prompt, answer), 1), torch.cat((torch.full_like(prompt, -100), answer), 1)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=2e-3)
    for step in range(arguments.steps):
        loss = model(tokens, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"Step {step + 1}: loss {loss.item():.3f}")

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = peft.PeftModel.from_pretrained(model.unload(), folder)
    with torch.no_grad():
        print(f"With the saved adapter: loss {model(tokens, labels=labels).loss.item():.3f}")


if __name__ == "__main__":
    main()

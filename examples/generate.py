"""Generates text from a pretrained Mamba-2 or hybrid model, first on the stock code and then on tegula."""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tegula


def generate(title: str, model: Any, tokenizer: Any, prompt: str, count: int) -> None:
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
    model.generate(**inputs, max_new_tokens=2, do_sample=False)  # Warms PyTorch up.
    start = time.perf_counter()
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0].tolist()
    rate = (len(tokens) - inputs.input_ids.shape[1]) / (time.perf_counter() - start)
    print(f"{title}, {rate:.1f} tokens/s: {tokenizer.decode(tokens, skip_special_tokens=True)}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-4.0-h-350m", help="a Hub name, or a folder")
    parser.add_argument("--prompt", default="The tiles of a Roman roof")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)

    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    except OSError as error:
        raise SystemExit(f"cannot load {options.model}; name another model, or a folder with one\n{error}") from None

    generate("stock", model, tokenizer, options.prompt, options.tokens)
    print(tegula.patch(model))
    generate("tegula", model, tokenizer, options.prompt, options.tokens)


if __name__ == "__main__":
    main()

"""Saves the logits that Python's transformers gives: reference.py MODEL FILE SENTENCE..."""

import sys

import torch
from safetensors.torch import save_file
from transformers import AutoModelForMaskedLM, AutoTokenizer


def main(name: str, path: str, *sentences: str) -> None:
    batch = AutoTokenizer.from_pretrained(name)(list(sentences), padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = AutoModelForMaskedLM.from_pretrained(name).eval()(**batch).logits
    save_file({"logits": logits[batch.attention_mask.bool()]}, path)


if __name__ == "__main__":
    main(*sys.argv[1:])

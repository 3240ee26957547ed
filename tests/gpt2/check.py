"""Checks sharded training of GPT-2 against transformers: `check.py COMMAND...`, which starts four processes."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, GPT2LMHeadModel

NAME = "openai-community/gpt2"
TEXTS = [
    "A model that is larger than one device can still be trained on several of them.",
    "Each process keeps a quarter of every weight, and asks the others for the rest.",
    "The gradients go back to their owners while the backward pass is still running.",
    "In the end, the weights are written to a file that other programs can open.",
]


def main(command: list[str]) -> None:
    rows = [ids[:12] for ids in AutoTokenizer.from_pretrained(NAME)(TEXTS)["input_ids"]]
    tokens, model = torch.tensor(rows), GPT2LMHeadModel.from_pretrained(NAME).eval()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tokens.json").write_text(json.dumps(rows))
        files = [hf_hub_download(NAME, "model.safetensors"), folder / "tokens.json", folder / "model.safetensors"]
        ours = json.loads(subprocess.check_output([*command, *files]))
        model.config.save_pretrained(folder)
        exported, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        opened = exported.eval()(tokens, labels=tokens).loss.item()

    optimizer, theirs = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-5, weight_decay=0.0), []
    for _ in ours:
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        theirs.append(loss.item())
    print(f"sharded: {ours}\nPyTorch: {theirs}\nthe exported file in transformers: {opened}")
    assert all(abs(a - b) < 1e-3 for a, b in zip([*ours, ours[-1]], [*theirs, opened], strict=True))


if __name__ == "__main__":
    main(sys.argv[1:])

"""What Python's transformers gives, saved to FILE.

reference.py logits MODEL FILE SENTENCE...
reference.py losses MODEL FILE FROZEN_LAYERS RATE CLIP, where FILE holds each step's batch
"""

import sys

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForMaskedLM, AutoTokenizer


def logits(name: str, path: str, *sentences: str) -> None:
    batch = AutoTokenizer.from_pretrained(name)(list(sentences), padding=True, return_tensors="pt")
    with torch.no_grad():
        found = AutoModelForMaskedLM.from_pretrained(name).eval()(**batch).logits
    save_file({"logits": found[batch.attention_mask.bool()]}, path)


def losses(name: str, path: str, frozen: str, rate: str, clip: str) -> None:
    model = AutoModelForMaskedLM.from_pretrained(name).eval()  # without dropout
    model.roberta.embeddings.requires_grad_(False)
    model.roberta.encoder.layer[: int(frozen)].requires_grad_(False)
    # These are burn's defaults.
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-5, weight_decay=1e-4)
    batches, found = load_file(path), []
    for step in range(len(batches)):
        tokens, labels = batches[str(step)].long()
        loss = model(tokens, attention_mask=tokens != model.config.pad_token_id, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), float(clip))
        optimizer.param_groups[0]["lr"] = float(rate) * (1 - step / len(batches))
        optimizer.step()
        found.append(loss.item())
    del batches, tokens, labels
    save_file({"losses": torch.tensor(found)}, path)


if __name__ == "__main__":
    {"logits": logits, "losses": losses}[sys.argv[1]](*sys.argv[2:])

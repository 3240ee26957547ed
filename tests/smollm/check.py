"""Checks LoRA over sharded weights against PyTorch, on SmolLM2-135M: `check.py COMMAND...`, which starts four processes."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoTokenizer, LlamaForCausalLM

NAME = "HuggingFaceTB/SmolLM2-135M"
RANK, ALPHA = 8, 16
TEXTS = [
    "A model that is larger than one device can still be tuned on several of them.",
    "Each process keeps a quarter of every frozen weight, and all of the adapters.",
    "The weights stay in half precision, and only the adapters get an optimizer.",
    "In the end, the adapters are merged into a file that other programs can open.",
]


class Lora(torch.nn.Module):
    """An adapter whose factors have burn's layout."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self.a = torch.nn.Parameter(torch.randn(layer.in_features, RANK) / RANK)
        self.b = torch.nn.Parameter(torch.zeros(RANK, layer.out_features))

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight + (self.a @ self.b).T * (ALPHA / RANK)


def main(command: list[str]) -> None:
    torch.manual_seed(0)
    rows = [ids[:12] for ids in AutoTokenizer.from_pretrained(NAME)(TEXTS)["input_ids"]]
    tokens, model = torch.tensor(rows), LlamaForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    adapters: dict[str, torch.nn.Parameter] = {}
    for name, layer in list(model.model.named_modules()):
        if name.endswith(("q_proj", "v_proj")):
            lora = Lora(layer)
            register_parametrization(layer, "weight", lora)
            adapters |= {f"{name}.weight.lora.a": lora.a, f"{name}.weight.lora.b": lora.b}

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tokens.json").write_text(json.dumps(rows))
        save_file({key: value.detach() for key, value in adapters.items()}, folder / "adapters.safetensors")
        ours = json.loads(subprocess.check_output([*command, hf_hub_download(NAME, "model.safetensors"), folder]))
        model.config.save_pretrained(folder)
        exported, report = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        assert not any(report.values()), report
        opened = exported.eval()(tokens, labels=tokens).loss.item()
        saved = (folder / "run.bpk").stat().st_size

    optimizer, theirs = torch.optim.AdamW(adapters.values(), lr=3e-4, eps=1e-5, weight_decay=0.0), []
    for _ in ours:
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        theirs.append(loss.item())
    adapter_bytes = sum(value.nbytes for value in adapters.values())
    print(f"sharded: {ours}\nPyTorch: {theirs}\nthe exported file in transformers: {opened}")
    print(f"the checkpoint has {saved} bytes, for {adapter_bytes} of adapters")
    assert all(abs(a - b) < 1e-3 for a, b in zip([*ours, ours[-1]], [*theirs, opened], strict=True))
    assert opened < ours[0] - 0.5 and saved < 4 * adapter_bytes


if __name__ == "__main__":
    main(sys.argv[1:])

"""Reads real checkpoints from the Hugging Face Hub with this crate, and compares them with what Python reads.

`python tests/hub.py SUITE`, with torch, safetensors and huggingface_hub. `SUITE` is the program of
`cargo test --release --test suite`. It downloads about 2.5 GB.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

MODELS = [
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "microsoft/resnet-50",
    "facebook/dinov2-small",
    "facebook/detr-resnet-50",
    "openai/whisper-tiny",
    "google-t5/t5-small",
    "distilbert/distilgpt2",
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]


def run(test: str, given: Path | str, other: Path) -> None:
    variables = os.environ | {"DP_TEST_CHECKPOINT": str(given), "DP_TEST_OTHER": str(other)}
    command = [sys.argv[1], "--ignored", "--exact", f"pytorch::hub::{test}"]
    output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=False).stdout
    assert "1 passed" in output, output


def resnet(state: dict[str, Tensor], x: Tensor) -> Tensor:
    """The logits of ResNet-18 or ResNet-50."""

    def layer(x: Tensor, conv: str, norm: str, stride: int) -> Tensor:
        weight = state[f"{conv}.weight"]
        x = functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        return functional.batch_norm(x, *(state[f"{norm}.{name}"] for name in ["running_mean", "running_var", "weight", "bias"]))

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({name[:8] for name in state if name.startswith("layer")}):
        stride, is_deep = 2 if block.endswith(".0") and block != "layer1.0" else 1, f"{block}.conv3.weight" in state
        y = layer(x, f"{block}.conv1", f"{block}.bn1", 1 if is_deep else stride).relu()
        y = layer(y, f"{block}.conv2", f"{block}.bn2", stride if is_deep else 1)
        if is_deep:
            y = layer(y.relu(), f"{block}.conv3", f"{block}.bn3", 1)
        if f"{block}.downsample.0.weight" in state:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


with tempfile.TemporaryDirectory() as folder:
    pickled, other = Path(folder, "model.bin"), Path(folder, "other.safetensors")
    for model in MODELS:
        path = hf_hub_download(model, "model.safetensors")
        state = load_file(path)
        torch.save(state, pickled)
        for given in [path, pickled]:
            run("a_checkpoint_is_copied", given, other)
            copy = load_file(other)
            assert copy.keys() == state.keys() and all(copy[name].equal(state[name]) for name in state)
        if model.startswith("timm/"):
            x = torch.randn(2, 3, 64, 64)
            save_file({"x": x, "y": resnet(state, x)}, other)
            run("a_resnet_gives_pytorchs_logits", path, other)
        print(f"{model}: {len(state)} tensors agree", flush=True)

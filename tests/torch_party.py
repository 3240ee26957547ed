"""The PyTorch side of the exchange test: trades weights and gradients through the folder given."""
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3)
        self.norm = nn.BatchNorm2d(2)
        self.square = nn.Linear(8, 8)
        self.layer_norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.conv(x)).tanh().flatten(1)
        return self.head(self.layer_norm(self.square(x)))


def main(folder: Path) -> None:
    net = Net()
    weights, batch, theirs = (
        load_file(folder / f"{name}.safetensors") for name in ("weights", "batch", "rust_gradients")
    )
    for name, parameter in net.named_parameters():
        parameter.data.copy_(weights[name])

    nn.functional.cross_entropy(net(batch["x"]), batch["y"].long()).backward()
    ours = {name: parameter.grad for name, parameter in net.named_parameters()}
    torch.testing.assert_close(theirs, ours, atol=1e-5, rtol=1e-5)
    save_file(ours, folder / "torch_gradients.safetensors")

    for name, parameter in net.named_parameters():
        parameter.grad = theirs[name]
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    # Saved through the wrapper, so that the names get their `module.` level.
    save_file(nn.DataParallel(net).state_dict(), folder / "state_dict.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""A PyTorch party, on iFLearner's own `Controller` and `PyTorchTrainer`. It has the digits 5 to 9."""

from pathlib import Path

import numpy as np
import torch
from iflearner.business.homo.argument import parser
from iflearner.business.homo.pytorch_trainer import PyTorchTrainer
from iflearner.business.homo.train_client import Controller
from safetensors.numpy import save_file
from sklearn.datasets import load_digits
from torch import Tensor, nn

LOCAL_RATE, SHARED_RATE, BATCH_ROWS = 0.1, 0.5, 32
Arrays = dict[str, np.ndarray]


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.head = nn.Linear(64, 128), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.hidden(x).relu())


def digits(held_out: bool) -> tuple[Tensor, Tensor]:
    """Every fifth image is held out, as in the Rust party."""
    x, y = load_digits(return_X_y=True)
    rows = (np.arange(len(y)) % 5 == 0) == held_out
    return torch.tensor(x[rows] / 16).float(), torch.tensor(y[rows])


def accuracy(model: nn.Module) -> float:
    x, y = digits(held_out=True)
    return (model(x).argmax(1) == y).float().mean().item()


class Party(PyTorchTrainer):
    def __init__(self, share: str, rounds: int, log: Path) -> None:
        self.model = Mlp()
        super().__init__(self.model)
        x, y = digits(held_out=False)
        self.x, self.y = x[y >= 5], y[y >= 5]
        self.share, self.rounds, self.log, self.round = share, rounds, log, 0

    def kind(self) -> PyTorchTrainer.ParameterType:
        shares_gradients = self.share == "gradients" and self.round > 1
        return self.ParameterType.ParameterGradient if shares_gradients else self.ParameterType.ParameterModel

    def backward(self, rows: Tensor) -> None:
        self.model.zero_grad()
        nn.functional.cross_entropy(self.model(self.x[rows]), self.y[rows]).backward()

    def fit(self, epoch: int) -> None:
        self.round = epoch
        if epoch > self.rounds:  # iFLearner has one more epoch than rounds
            self.save("final", super().get())
        elif epoch > 1 and self.share == "gradients":
            self.backward(torch.arange(len(self.y)))
        elif epoch > 1:
            for rows in torch.randperm(len(self.y)).split(BATCH_ROWS):
                self.backward(rows)
                torch.optim.SGD(self.model.parameters(), LOCAL_RATE).step()

    def get(self) -> Arrays:
        return self.save(f"sent-{self.round}", super().get(self.kind()))

    def set(self, parameters: Arrays) -> None:
        super().set(self.save(f"received-{self.round}", parameters), self.kind())
        if self.kind() == self.ParameterType.ParameterGradient:
            torch.optim.SGD(self.model.parameters(), SHARED_RATE).step()

    def evaluate(self, epoch: int) -> dict[str, float]:
        return {"accuracy": accuracy(self.model)}

    def save(self, name: str, arrays: Arrays) -> Arrays:
        save_file(arrays, self.log / f"{name}.safetensors")
        return arrays


if __name__ == "__main__":
    parser.add_argument("--share", choices=["weights", "gradients"], default="weights")
    parser.add_argument("--log", type=Path, required=True)
    args = parser.parse_args()
    args.log.mkdir(exist_ok=True)
    torch.manual_seed(0)
    Controller(args, Party(args.share, args.epochs - 1, args.log)).run()

"""Usage: torch_steps.py WORKLOAD CORES

For each line of input, `ddp` or `threads`, makes one training step that way and prints its
milliseconds. The ranks of `ddp` have one core each, and talk over gloo on loopback.
"""
import os
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing import get_context
from multiprocessing.connection import Connection

import torch
from torch import distributed, nn


class MeanOverTime(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(1)


def build(workload: str) -> tuple[nn.Module, torch.Tensor]:
    layers: list[nn.Module]
    if workload == "mlp":
        layers = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)]
        return nn.Sequential(*layers), torch.rand(512, 784)
    if workload == "cnn":
        layers = [nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
        layers += [nn.Conv2d(32, 64, 3, stride=2), nn.BatchNorm2d(64), nn.ReLU()]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 15 * 15, 10)), torch.rand(64, 3, 32, 32)
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers, MeanOverTime(), nn.Linear(128, 10)), torch.rand(32, 64, 128)


def trainer(model: nn.Module, x: torch.Tensor) -> Callable[[], None]:
    adam, classes = torch.optim.Adam(model.parameters(), lr=1e-4), torch.arange(len(x)) % 10

    def step() -> None:
        adam.zero_grad()
        nn.functional.cross_entropy(model(x), classes).backward()
        adam.step()

    return step


def serve(workload: str, cores: int, rank: int | None, store: str, pipe: Connection) -> None:
    """A rank of DDP, or with no rank the process that uses threads."""
    model, x = build(workload)
    torch.set_num_threads(cores if rank is None else 1)
    if rank is not None:
        distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=cores)
        model, x = nn.parallel.DistributedDataParallel(model), x.chunk(cores)[rank]
    step = trainer(model, x)
    while pipe.recv():
        start = time.perf_counter()
        step()
        pipe.send(time.perf_counter() - start)
    if rank is not None:
        distributed.destroy_process_group()


def main(workload: str, cores: int, store: str) -> None:
    context = get_context("spawn")
    pipes: dict[str, list[Connection]] = {"ddp": [], "threads": []}
    for rank in [None, *range(cores)]:
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(workload, cores, rank, store, theirs)).start()
        pipes["threads" if rank is None else "ddp"].append(ours)
    for line in sys.stdin:
        for pipe in pipes[line.strip()]:
            pipe.send(True)
        print(max(pipe.recv() for pipe in pipes[line.strip()]) * 1e3, flush=True)
    for pipe in pipes["ddp"] + pipes["threads"]:
        pipe.send(False)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], int(sys.argv[2]), f"{folder}/store")

"""One rank of PyTorch's DDP and FSDP2 on the `links` workload: `ddp.py RANK HOSTS`.

Rank 0 prints a line per contender, as the Rust side does: name, hosts and median milliseconds.
"""
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

LAYERS, WIDTH, ROWS, COMPUTE_SECONDS, WARMUP, STEPS = 16, 256, 4, 0.6, 3, 7


class Wait(torch.autograd.Function):
    """A layer's share of the compute time: a third forward, two thirds backward."""

    @staticmethod
    def forward(_: object, x: torch.Tensor) -> torch.Tensor:
        time.sleep(COMPUTE_SECONDS / LAYERS / 3)
        return x.clone()

    @staticmethod
    def backward(_: object, grad: torch.Tensor) -> torch.Tensor:
        time.sleep(COMPUTE_SECONDS / LAYERS * 2 / 3)
        return grad


class Layer(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return Wait.apply(super().forward(x).tanh())


def stack() -> nn.Sequential:
    return nn.Sequential(*(Layer(WIDTH, WIDTH) for _ in range(LAYERS)))


def ddp(bucket_mb: float, compress: bool) -> nn.Module:
    model = DistributedDataParallel(stack(), bucket_cap_mb=bucket_mb)
    if compress:
        model.register_comm_hook(None, fp16_compress_hook)
    return model


def fsdp() -> nn.Module:
    """With a unit per layer."""
    layers, mesh = stack(), init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*layers, layers):
        fully_shard(unit, mesh=mesh)
    return layers


def step_ms(model: nn.Module) -> int:
    optimizer = torch.optim.Adam(model.parameters())
    x, times = torch.randn(ROWS, WIDTH), []
    for _ in range(WARMUP + STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times[WARMUP:]))


def main() -> None:
    rank, hosts = map(int, sys.argv[1:])
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method="tcp://10.77.0.1:29500", rank=rank, world_size=hosts)
    # To overlap, the buckets are scaled to the model as DDP's default is to one of 200 MB.
    for name, make in [
        ("DDP, one bucket", lambda: ddp(100, False)),
        ("DDP, overlapped", lambda: ddp(0.5, False)),
        ("DDP, overlapped, f16", lambda: ddp(0.5, True)),
        ("FSDP2", fsdp),
    ]:
        ms = step_ms(make())
        if rank == 0:
            print(name, hosts, ms, sep="\t")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Runs iFLearner's own server on loopback with a Rust party and a PyTorch party, and checks the result.

    micromamba create -n federation -c conda-forge python=3.9 pytorch-cpu=1.13 numpy=1.21 scikit-learn safetensors pip
    micromamba run -n federation pip install iflearner==0.1.0 werkzeug==2.2.3
    cargo build --release -p party
    micromamba run -n federation python examples/party/federate.py target/release/party
"""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_state
from torch_party import Arrays, Mlp, accuracy

ROUNDS = 20


def free_ports() -> list[int]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [first.getsockname()[1], second.getsockname()[1]]


def federate(program: Path, parties: list[str], share: str, folder: Path) -> None:
    """Each party leaves its log in the folder of its name."""
    port, http_port = free_ports()
    address, epochs = f"127.0.0.1:{port}", ["--epochs", str(ROUNDS + 1)]
    commands = {
        "burn": [str(program), "--rounds", str(ROUNDS), "--devices", "cpu:2"],
        "torch": [sys.executable, str(Path(__file__).resolve().with_name("torch_party.py")), *epochs],
    }
    folder.mkdir()
    with ExitStack() as stack:
        output = stack.enter_context(open(folder / "output", "w"))

        def start(command: list[str]) -> subprocess.Popen[bytes]:
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=output, stderr=output))
            stack.callback(process.kill)
            return process

        def require(condition: bool, what: str) -> None:
            if not condition:
                sys.exit(f"{(folder / 'output').read_text()[-4000:]}\n{what} failed")

        addresses = ["--addr", address, "--http_addr", f"127.0.0.1:{http_port}"]
        module = "iflearner.business.homo.aggregate_server"
        server = start([sys.executable, "-m", module, "-n", str(len(parties)), *epochs, *addresses])
        deadline = time.monotonic() + 120
        while not is_listening(port):
            require(server.poll() is None and time.monotonic() < deadline, "the server")
            time.sleep(0.2)
        flags = ["--server", address, "--share", share]
        running = {name: start([*commands[name], *flags, "--name", name, "--log", name]) for name in parties}
        for name, process in running.items():
            require(process.wait(600) == 0, f"the {name} party")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def gap(a: Arrays, b: Arrays) -> float:
    assert {name: value.shape for name, value in a.items()} == {name: value.shape for name, value in b.items()}
    return max(float(np.abs(a[name] - b[name]).max()) for name in a)


def final_accuracy(log: Path) -> float:
    model = Mlp()
    model.load_state_dict(load_state(log / "final.safetensors"))
    return accuracy(model)


def main(program: Path, root: Path) -> None:
    parties = ["burn", "torch"]
    for share in ["weights", "gradients"]:
        alone = []
        for name in parties:
            federate(program, [name], share, root / f"{share}-{name}")
            alone.append(final_accuracy(root / f"{share}-{name}" / name))
        federate(program, parties, share, root / share)

        def logged(name: str) -> list[Arrays]:
            return [load_file(root / share / party / f"{name}.safetensors") for party in parties]

        gaps = []
        for number in range(1, ROUNDS + 1):
            ours, theirs = logged(f"sent-{number}")
            assert gap(ours, theirs) > 1e-3, f"the parties sent the same in round {number}"
            mean = {name: (ours[name].astype(np.float64) + theirs[name]) / 2 for name in ours}
            gaps += [gap(received, mean) for received in logged(f"received-{number}")]
        apart, together = gap(*logged("final")), final_accuracy(root / share / "burn")
        print(
            f"sharing {share}: results within {max(gaps):.1e} of the mean, final weights {apart:.1e} apart, "
            f"accuracy {together:.4f} together, {alone[0]:.4f} and {alone[1]:.4f} alone"
        )
        assert max(gaps) < 1e-12 and apart < 1e-6 and together > max(alone)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), Path(scratch))

"""Kills `pretrain` again and again, and compares its weights with those of a run that never stopped.

resume.py PRETRAIN LAUNCHER..., where the launcher takes a number of processes next.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from array import array
from pathlib import Path

TEXT = Path(__file__).parent.parent / "LICENSE-APACHE"
# Those of the default model. Each of its tensors fills whole blocks of 256 bytes.
WEIGHTS = 256 * 64 + 2 * (12 * 64 * 64 + 4 * 64) + 2 * 64


def weights(folder: Path) -> array:
    """In burn's format, 10 bytes end with the length of an index, and the tensors follow that."""
    data = (folder / "update-00000060.bpk").read_bytes()
    start = -(-(10 + int.from_bytes(data[6:10], "little")) // 256) * 256
    return array("f", data[start : start + 4 * WEIGHTS])


def run(folder: Path, processes: int, flags: list[str], stop: signal.Signals | None = None) -> None:
    """With `stop`, the processes get that signal at some moment after the first save."""
    pretrain, *launcher = sys.argv[1:]
    options = ["--devices", "cpu:1", "--steps", "60", "--batch-size", "16", "--save-every", "3", "--output", folder]
    command = [*launcher, str(processes), pretrain, TEXT, *options, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL if stop else None, text=True) as job:
        if stop:
            lines = (line for line in job.stdout or [] if "held-out" in line)
            next(lines), next(lines)
            time.sleep(random.random() * 0.1)
            tasks = Path(f"/proc/{job.pid}/task").iterdir()
            for child in [child for task in tasks for child in (task / "children").read_text().split()]:
                os.kill(int(child), stop)
        output = job.communicate()[0]
    assert ("after update 60" in output) == (stop is None), output
    assert stop == signal.SIGKILL or (job.returncode == 0 and "saved in" in output)


def gap(reference: tuple[int, list[str]], killed: tuple[int, list[str]], resumed: tuple[int, list[str]]) -> float:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        whole, broken = Path(first), Path(second)
        run(whole, *reference)
        for stop in [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL]:
            run(broken, *killed, stop)
        run(broken, *resumed)
        names = sorted(file.name for file in broken.iterdir())
        assert names[:4] == [".lock", "best.bpk", "loss.svg", "losses.json"] and len(names) == 6, names
        return max(abs(a - b) for a, b in zip(weights(whole), weights(broken), strict=True))


def main() -> None:
    random.seed(7)
    sharded, dropout = ["--sharded"], ["--dropout", "0.1"]
    for name, limit, runs in [
        ("3 processes, then 2, against 1", 1e-5, [(1, []), (3, []), (2, [])]),
        ("the same with sharded weights", 1e-5, [(1, []), (3, sharded), (2, sharded)]),
        ("3 processes with dropout", 0.0, [(3, dropout)] * 3),
        ("the same with sharded weights", 0.0, [(3, dropout + sharded)] * 3),
    ]:
        found = gap(*runs)
        print(f"{name}: the weights differ by {found:.1e}", flush=True)
        assert found <= limit


if __name__ == "__main__":
    main()

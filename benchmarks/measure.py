"""What the benchmarks measure with."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).resolve().parents[1]


def run_measured(arguments: list[str]) -> dict[str, Any]:
    """Runs a Python script whose last line is a JSON object, and adds `peak_bytes`: the sum of the peak
    resident memory of it and of every process that it starts, from start to exit. Needs Linux."""
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen([sys.executable, *arguments], stdout=output, stderr=errors)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                for member in (process, *process.children(recursive=True)):
                    peak = max(peaks.get(member.pid, 0), peak_bytes(member.pid))
                    peaks[member.pid] = 0 if is_reaper(member) else peak
            time.sleep(0.2)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(f"{arguments} failed:\n{errors.read()}")
        return json.loads(output.read().splitlines()[-1]) | {"peak_bytes": sum(peaks.values())}


def is_reaper(process: psutil.Process) -> bool:
    """A fork that only waits for a fork of its own. All its pages are its parent's, which are counted there."""
    children, parent = process.children(), process.parent()
    return len(children) == 1 and process.cmdline() == children[0].cmdline() == parent.cmdline()


def peak_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def save_with_tokenizer(model: Any, folder: str) -> None:
    """For a random model that is only given token ids. Its tokenizer has one token, and no end token."""
    import tokenizers
    import transformers

    model.save_pretrained(folder)
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def matmul_gflops() -> float:
    """The best rate of large float32 products, over both of torch's CPU back ends."""
    import torch

    best = 0.0
    for size in (1024, 2048):
        dense = torch.randn(size, size)
        for operand in (dense, dense.to_mkldnn()) if torch.backends.mkldnn.is_available() else (dense,):
            for _ in range(8):
                started = time.perf_counter()
                torch.nn.functional.linear(operand, dense)
                best = max(best, 2 * size**3 / (time.perf_counter() - started) / 1e9)
        for _ in range(8):
            started = time.perf_counter()
            dense.T @ dense.clone()
            best = max(best, 2 * size**3 / (time.perf_counter() - started) / 1e9)
    return best

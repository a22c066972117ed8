"""What the benchmarks measure with."""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).resolve().parents[1]
POLL_S = 0.2


class Script:
    """A running Python script whose last line is a JSON object. Needs Linux."""

    def __init__(self, arguments: list[str], folder: Path, **options: Any) -> None:
        self._arguments, self._peaks = arguments, {}
        self._output, self._errors = folder / "output", folder / "errors"
        with self._output.open("w") as output, self._errors.open("w") as errors:
            self.process = psutil.Popen([sys.executable, *arguments], stdout=output, stderr=errors, **options)

    def tree(self) -> list[psutil.Process]:
        """Parents come before their children."""
        with suppress(psutil.Error):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def runs_for(self, seconds: float) -> bool:
        """Notes the memory and waits. False as soon as the script has ended."""
        for member in self.tree():
            with suppress(psutil.Error, OSError):
                peak = max(self._peaks.get(member.pid, 0), peak_bytes(member.pid))
                self._peaks[member.pid] = 0 if is_reaper(member) else peak
        with suppress(psutil.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode is None

    def result(self) -> dict[str, Any]:
        """With `peak_bytes`: the sum of the peak resident memory of it and of every process that it started."""
        if self.process.returncode:
            raise subprocess.SubprocessError(f"{self._arguments} failed:\n{self._errors.read_text()}")
        last_line = self._output.read_text().splitlines()[-1]
        return json.loads(last_line) | {"peak_bytes": sum(self._peaks.values())}


def run_measured(arguments: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        script = Script(arguments, Path(folder))
        while script.runs_for(POLL_S):
            pass
        return script.result()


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

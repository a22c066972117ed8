"""What the benchmarks measure with."""

import json
import math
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
POLL_S, SEARCH_S = 0.2, 1.0


class Script:
    """A running Python script whose last line is a JSON object. Needs Linux."""

    def __init__(self, arguments: list[str], folder: Path, **options: Any) -> None:
        self._arguments, self._peaks = arguments, {}
        self._members, self._reapers, self._searched_at = [], set(), -math.inf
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
        # A search for processes takes milliseconds, in which all of the script's threads wait for one of them.
        if time.monotonic() - self._searched_at > SEARCH_S:
            self._members, self._searched_at = self.tree(), time.monotonic()
            self._reapers |= reapers(self._members)
        for member in self._members:
            with suppress(OSError):
                self._peaks[member] = max(self._peaks.get(member, 0), peak_bytes(member.pid))
        return self.waits_for(seconds)

    def waits_for(self, seconds: float) -> bool:
        with suppress(psutil.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode is None

    def result(self) -> dict[str, Any]:
        """With `peak_bytes`: the sum of the peak resident memory of it and of every process that it started."""
        if self.process.returncode:
            raise subprocess.SubprocessError(f"{self._arguments} failed:\n{self._errors.read_text()}")
        last_line = self._output.read_text().splitlines()[-1]
        peaks = (peak for member, peak in self._peaks.items() if member not in self._reapers)
        return json.loads(last_line) | {"peak_bytes": sum(peaks)}


def run_measured(arguments: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        script = Script(arguments, Path(folder))
        while script.runs_for(POLL_S):
            pass
        return script.result()


def reapers(tree: list[psutil.Process]) -> set[psutil.Process]:
    """Forks that only wait for a fork of their own. All their pages are their parents', which are counted there."""
    facts = {}
    for member in tree:
        with suppress(psutil.Error):
            facts[member] = member.ppid(), member.cmdline()
    commands = {member.pid: command for member, (_, command) in facts.items()}
    return {
        member
        for member, (parent, command) in facts.items()
        if commands.get(parent) == command
        and [own for above, own in facts.values() if above == member.pid] == [command]
    }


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

"""Oversized inputs through the command line, on a tiny random model, beside a usual run of one step.

python benchmarks/sizes.py [--cases NAME ...]

Each must end with exit status 2 and no traceback, within 10 s of its start and 2 GiB of the usual run's memory.
Needs Linux, and 2 GB of room in the temporary folder.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow
from measure import ROOT, peak_bytes
from pyarrow import parquet

MOST_S, MOST_EXTRA_BYTES = 10, 2 * 2**30
DEADLINE_S = 120
CONFIG = """\
model: ./model
device: cpu
max_steps: 1
batch_size: 2
data: {train: rows.jsonl}
rewards: ["rewards.py:length"]
algorithm: {num_generations: 2}
rollout: {max_completion_length: 4}
"""
REWARDS = """\
def length(completions, **_):
    return [float(len(str(completion))) for completion in completions]


def attaches(solution_str, ground_truth):
    return {"score": 1.0, "trace": "x" * 200_000_000}
"""


@dataclass(frozen=True)
class Command:
    arguments: list[str]
    open_files: int | None = None  # as `ulimit -n` sets it


@dataclass(frozen=True)
class Result:
    seconds: float
    peak_bytes: int  # the sum of the peaks of all its processes
    status: int
    output: str


def train(folder: Path, *overrides: str, open_files: int | None = None) -> Command:
    return Command(["train", "../config.yaml", f"output_dir={folder / 'run'}", *overrides], open_files)


def one_line(start: str, piece: str, megabytes: int, end: str, folder: Path) -> Command:
    with (folder / "a.jsonl").open("w") as file:
        file.write(start)
        file.writelines([piece * (10**6 // len(piece))] * megabytes)
        file.write(end + "\n")
    return train(folder, "data.train=a.jsonl")


def packed(folder: Path, **columns: Any) -> Command:
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False}
    parquet.write_table(pyarrow.table(columns), folder / "a.parquet", **options)
    return train(folder, "data.train=a.parquet")


def repeated_text(folder: Path) -> Command:
    """4 GiB, unpacked."""
    return packed(folder, prompt=pyarrow.DictionaryArray.from_arrays(np.zeros(4096, np.int32), ["x" * 2**20]))


def nested_objects(folder: Path) -> Command:
    items = pyarrow.array(np.zeros(3_000_000, np.int8))
    for _ in range(4):
        items = pyarrow.StructArray.from_arrays([items], ["a"])
    return packed(folder, prompt=["q"], extra=pyarrow.ListArray.from_arrays([0, len(items)], items))


def anchors(folder: Path) -> Command:
    levels = (f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 9}]\n" for level in range(12))
    (folder / "config.yaml").write_text("a0: &a0 [x]\n" + "".join(levels))
    (folder / "metrics.jsonl").write_text('{"step": 1, "loss": 1.0}\n')
    return Command(["report", "."])


MESSAGE = '{"role":"user","content":"hi"}'
CASES: dict[str, Callable[[Path], Command]] = {
    "config_number": lambda folder: train(folder, "batch_size=1000000000"),
    "batch_of_repeats": lambda folder: train(folder, "batch_size=1000000"),
    "line_of_2_gb": partial(one_line, '{"prompt": "', "word ", 2000, '"}'),
    "line_of_messages": partial(one_line, '{"prompt": [', MESSAGE + ",", 1000, MESSAGE + "]}"),
    "parquet_text": repeated_text,
    "parquet_objects": nested_objects,
    "row_of_14_mb": partial(one_line, '{"prompt": "', "word ", 14, '"}'),
    "reward_value": lambda folder: train(folder, "rewards=[../rewards.py:attaches]"),
    "open_files": partial(train, open_files=32),
    "report_anchors": anchors,
}


def write_project(folder: Path) -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    import tiny

    tiny.save_model(folder / "model", "llama")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.ROWS))
    (folder / "config.yaml").write_text(CONFIG)
    (folder / "rewards.py").write_text(REWARDS)


def run(project: Path, prepare: Callable[[Path], Command]) -> Result:
    with tempfile.TemporaryDirectory(dir=project) as folder, tempfile.TemporaryFile("w+") as output:
        command, peaks = prepare(Path(folder)), dict[int, int]()

        def limit_files() -> None:
            if command.open_files:
                resource.setrlimit(resource.RLIMIT_NOFILE, (command.open_files,) * 2)

        started, arguments = time.perf_counter(), [sys.executable, "-m", "syncline", *command.arguments]
        process = psutil.Popen(
            arguments, cwd=folder, stdout=subprocess.DEVNULL, stderr=output, preexec_fn=limit_files
        )
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                for member in (process, *process.children(recursive=True)):
                    peaks[member.pid] = max(peaks.get(member.pid, 0), peak_bytes(member.pid))
            if time.perf_counter() - started > DEADLINE_S:
                process.kill()
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        output.seek(0)
        return Result(seconds, sum(peaks.values()), process.wait(), output.read())


def report(name: str, result: Result, usual: Result) -> bool:
    extra_bytes = result.peak_bytes - usual.peak_bytes
    faults = {
        "TOO SLOW": result.seconds > MOST_S,
        "TOO LARGE": extra_bytes > MOST_EXTRA_BYTES,
        "TRACEBACK": "Traceback" in result.output,
        "NOT REFUSED": result.status != 2,
    }
    found = "".join(f"{fault}: " for fault, is_there in faults.items() if is_there)
    message = result.output.strip().rpartition("\n")[2]
    print(
        f"{name:<18}{result.seconds:8.1f}{extra_bytes / 2**30:+11.2f}{result.status:8}  {found}{message}",
        flush=True,
    )
    return not found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_project(project := Path(folder))
        if (usual := run(project, train)).status:
            sys.exit(f"The usual run failed:\n{usual.output}")
        print(f"The usual run takes {usual.seconds:.1f} s and {usual.peak_bytes / 2**30:.2f} GiB.")
        print(f"{'':<18}{'wall s':>8}{'GiB above':>11}{'status':>8}  message", flush=True)
        met = [report(name, run(project, CASES[name]), usual) for name in options.cases]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()

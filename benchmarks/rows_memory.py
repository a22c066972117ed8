"""What ten times the rows add to the memory that isn't mapped, for each source, with short rows and usual ones.

python benchmarks/rows_memory.py [--sources NAME ...] [--rows short usual]

Each is loaded in a new process, which goes through all the rows, hashes them as a checkpoint does, and shuffles them.
At the end and at its peak, RssAnon must have grown by under 10% of the larger file's size. Needs Linux.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

MOST_SHARE = 0.1
COUNTS = {"short": 1_000_000, "usual": 200_000}  # in the larger file
SOURCES = {
    "jsonl": "rows.jsonl",
    "json": "rows.json",
    "wrapped": "wrapped.json",
    "csv": "rows.csv",
    "parquet": "rows.parquet",
    "folder": "saved",
    "dataset": "saved",
    "iterable": "rows.jsonl",
}


def make_rows(kind: str, count: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyzé", k=rng.randint(2, 8))) for _ in range(5000)]
    for _ in range(count):
        if kind == "short":
            a, b = rng.randrange(10**6), rng.randrange(10**6)
            yield {"prompt": f"What is {a}+{b}?", "answer": str(a + b)}
        else:
            yield {"prompt": " ".join(rng.choices(words, k=40)), "answer": " ".join(rng.choices(words, k=80))}


def write_files(folder: Path, kind: str, count: int) -> None:
    import datasets
    import pyarrow
    from pyarrow import parquet

    rows = list(make_rows(kind, count))
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    (folder / "rows.jsonl").write_text("\n".join(lines))
    (folder / "rows.json").write_text(array := f"[{','.join(lines)}]")
    (folder / "wrapped.json").write_text(f'{{"data": {array}}}')
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    parquet.write_table(table := pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    datasets.disable_progress_bars()
    datasets.Dataset(table, fingerprint="rows").save_to_disk(folder / "saved")


def anonymous_bytes(pid: int | str) -> int:
    """With shared memory, which is what a file in a tmpfs would count as."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(("RssAnon", "RssShmem")))


def load(name: str, path: str) -> None:
    from types import SimpleNamespace

    from syncline.data.mixture import Mixture
    from syncline.data.rows import load_rows
    from syncline.data.stream import PromptStream

    class Drawn(SimpleNamespace):
        def __len__(self) -> int:
            return len(rows)

    source: Any = path
    if name == "dataset":
        import datasets

        source = datasets.load_from_disk(path)
    elif name == "iterable":
        source = map(json.loads, Path(path).open())  # noqa: SIM115
    started = time.process_time()
    rows = load_rows(source, {}, "data.train")
    seconds = time.process_time() - started
    assert sum(1 for _ in rows) == len(rows) and rows.digests.max()
    drawn: Any = Drawn(rows=rows)
    stream = PromptStream(Mixture([drawn]), shuffle=True, seed=0, epochs=1)
    assert rows.place(next(stream.rows_ahead(stream.state(), [0])))
    print(json.dumps([seconds, anonymous_bytes("self")]))


def measure(name: str, path: Path) -> tuple[float, int, int]:
    """The seconds of processor time to load, and the bytes at the end and at the peak."""
    process, peak = (
        subprocess.Popen([sys.executable, __file__, "--load", name, path], stdout=subprocess.PIPE),
        0,
    )
    while process.poll() is None:
        with suppress(OSError):
            peak = max(peak, anonymous_bytes(process.pid))
        time.sleep(0.005)
    seconds, end = json.loads(process.communicate()[0])
    return seconds, end, max(peak, end)


def report(kind: str, name: str, small: Path, large: Path) -> bool:
    path = large / SOURCES[name]
    size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    (_, *before), (seconds, *after) = measure(name, small / SOURCES[name]), measure(name, path)
    end, peak = ((more - less) / size for less, more in zip(before, after, strict=True))
    is_met = max(end, peak) < MOST_SHARE
    print(
        f"{kind:<7}{name:<10}{COUNTS[kind]:>10,}{size / 2**20:>10.0f}{seconds:>8.1f}{end:>+9.1%}{peak:>+9.1%}"
        + ("" if is_met else "  TOO LARGE"),
        flush=True,
    )
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--rows", nargs="+", choices=COUNTS, default=list(COUNTS))
    parser.add_argument("--load", nargs=2, help=argparse.SUPPRESS)
    options, met = parser.parse_args(), []
    if options.load:
        return load(*options.load)
    print(f"{'':<17}{'rows':>10}{'file MiB':>10}{'load s':>8}{'at end':>9}{'at peak':>9}", flush=True)
    for kind in options.rows:
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            write_files(Path(small), kind, COUNTS[kind] // 10)
            write_files(Path(large), kind, COUNTS[kind])
            met += [report(kind, name, Path(small), Path(large)) for name in options.sources]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()

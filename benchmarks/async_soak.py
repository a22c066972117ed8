"""500 async steps on a tiny model, watching memory and file handles.

python benchmarks/async_soak.py [STEPS]
"""

import contextlib
import io
import statistics
import sys
import tempfile

import psutil
from measure import ROOT

import syncline

sys.path.append(str(ROOT))
from tests import tiny, tiny_rewards


class Watcher(io.StringIO):
    """Stands in for the terminal, and looks at all the run's processes at the line of every so many steps."""

    def __init__(self, every: int) -> None:
        super().__init__()
        self._every = every
        self.memory_mib: list[float] = []  # resident, with a shared page counted once
        self.handles: list[int] = []

    def write(self, text: str) -> int:
        if text.startswith("step ") and int(text[5:].partition("/")[0]) % self._every == 0:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            self.memory_mib.append(sum(process.memory_full_info().pss for process in family) / 2**20)
            self.handles.append(sum(process.num_fds() for process in family))
        return len(text)


def main() -> None:
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 500
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(Watcher(steps // 20)) as seen:
        config = {
            "model": tiny.save_model(f"{folder}/model", "llama", num_hidden_layers=1),
            "output_dir": f"{folder}/run",
            "device": "cpu",
            "max_steps": steps,
            "batch_size": 8,
            "rollout": {"max_completion_length": 8},
            "driver": {"mode": "async"},
            "checkpoint": {"every": 37},
        }
        syncline.train(config, [tiny_rewards.letters], tiny.ROWS)
    memory, handles = (
        [statistics.median(values[3:8]), statistics.median(values[-5:])]
        for values in (seen.memory_mib, seen.handles)
    )
    print(
        f"{steps} steps, early and late: {memory[0]:.0f} and {memory[1]:.0f} MiB, "
        f"{handles[0]} and {handles[1]} file handles"
    )
    sys.exit(0 if memory[1] <= 1.02 * memory[0] and handles[1] <= handles[0] else 1)


if __name__ == "__main__":
    main()

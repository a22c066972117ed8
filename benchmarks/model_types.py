"""One GRPO step on a tiny random model of every causal type in transformers, compared with stock transformers.

python benchmarks/model_types.py [--types gpt2 mamba] [--results FILE] [--set lora.rank=4 trainer.dp=2]

Each model is saved with save_pretrained and trained by `syncline.train`, in float32. It counts as equal if every
sampled log-prob is within 1e-4 of the stock model's for that sample alone, and the export, as from_pretrained loads
it, has each tensor's update to within 1e-3 of that update's norm. Weights that a model's code fixes stay fixed.
With --results, a second call runs only the
types that the file lacks, or that --types names.
"""

import argparse
import json
import logging
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import transformers
from measure import ROOT

from syncline import InputError
from syncline.config.inputs import ModelConfig
from syncline.models.finding import find_model

sys.path.insert(0, str(ROOT))
from tests.models import against_stock, every_type
from tests.reuse import reusing_ranks

TARGET = 0.9
EQUAL, REFUSED, WRONG, CRASHED, UNBUILT = "equal", "refused", "WRONG", "CRASHED", "no stock model"


def described(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def outcome(model_type: str, folder: Path, overrides: list[str]) -> tuple[str, str]:
    """The verdict, and its reason or the model's path."""
    model = folder / model_type
    try:
        every_type.save_model(model, model_type)
        against_stock.load(model)
    except Exception as error:
        return UNBUILT, described(error)
    try:
        config = against_stock.grpo_step(model, folder, overrides)
    except InputError as error:
        return REFUSED, str(error).replace(f"{folder}/", "")
    except Exception as error:
        return CRASHED, described(error)
    try:
        against_stock.assert_step_equals_stock(model, config)
    except Exception as error:
        return WRONG, described(error)
    return EQUAL, "general" if find_model(ModelConfig(path=str(model))).general else "tuned"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--types", nargs="+", choices=every_type.TYPES, metavar="TYPE")
    parser.add_argument("--results", type=Path)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    saved = options.results
    results = json.loads(saved.read_text()) if saved and saved.exists() else {}
    with reusing_ranks() if options.set else nullcontext():
        for name in options.types or [each for each in every_type.TYPES if each not in results]:
            with (
                tempfile.TemporaryDirectory() as folder,
                redirect_stdout(StringIO()),
                redirect_stderr(StringIO()),
            ):
                results[name] = outcome(name, Path(folder), options.set)
            print(f"{name:<28}{results[name][0]:<16}{results[name][1]}", flush=True)
            if saved:
                saved.write_text(json.dumps(results, indent=1))
    counts = Counter(verdict for verdict, _ in results.values())
    tuned, share = sum(note == "tuned" for _, note in results.values()), counts[EQUAL] / len(results)
    print(f"\ntransformers {transformers.__version__}, {len(results)} types: {dict(counts)}")
    print(f"{share:.1%} equal (target {TARGET:.0%}), {tuned} of them on the tuned path")
    sys.exit(0 if share >= TARGET and not counts[WRONG] + counts[CRASHED] else 1)


if __name__ == "__main__":
    main()

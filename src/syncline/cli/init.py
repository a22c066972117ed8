"""`syncline init`: a small project that learns in minutes on a CPU, to be changed into the user's own."""

import json
import os
import random
import shlex
from pathlib import Path
from typing import Annotated

import typer

from syncline.cli.output import say
from syncline.errors import InputError

_CONFIG = """\
# Teaches a small chat model to answer in one word. Any key can also be set on the command line:
#   syncline train config.yaml max_steps=20
model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder
output_dir: runs/first  # from the current folder; other paths are from this file's
max_steps: 12
batch_size: 4  # rows a step

data:
  train: train.jsonl  # or JSON, CSV, TSV, Parquet, a glob or a hub dataset
  eval: test.jsonl  # scored before and after training
  chat: true  # each prompt is a user's turn in the model's chat template
  # columns: {prompt: question}  # if yours have other names

rewards:
  - exact_match  # built in: is the completion the row's answer?
  - {name: "rewards.py:brevity", weight: 0.2}

algorithm:
  name: grpo
  num_generations: 8  # completions a row

optimizer:
  learning_rate: 2e-5  # high, for a short run; RL usually takes 1e-6

rollout:
  max_completion_length: 16  # tokens
"""

_REWARDS = '''\
"""Reward functions, which config.yaml names. Those written for TRL or verl work as they are."""


def brevity(completions, **columns):
    """One score for each completion: 1 for one word, 1/2 for two, and so on. None would leave it unscored.

    `columns` has a list for each of the data's other columns, such as columns["answer"], and `prompts`.
    """
    # The completion of a chat is a list of messages, and that of plain text is text.
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    return [1 / len(text.split()) if text.strip() else 0.0 for text in texts]
'''

# Each field's values for training, and those held out.
_FIELDS = {
    "name": ("Emma Omar Lena Hugo Nina Ivan Sara Paul Rosa Felix", "Clara David Maya Oscar"),
    "city": ("Oslo Lima Cairo Dublin Tokyo Madrid Toronto Vienna", "Berlin Sydney Lisbon Boston"),
    "job": ("baker nurse pilot farmer writer lawyer painter driver", "teacher dentist singer tailor"),
    "pet": ("cat dog parrot rabbit turtle horse", "hamster goat lizard"),
}


def _rows(count: int, *, held_out: bool) -> str:
    rng, lines = random.Random(held_out), []
    for _ in range(count):
        names = rng.sample(list(_FIELDS), len(_FIELDS))
        record = {name: rng.choice(_FIELDS[name][held_out].split()) for name in names}
        facts, asked = ", ".join(f"{name}: {value}" for name, value in record.items()), rng.choice(names)
        row = {"prompt": f"{facts}\nWhat is the {asked}? Answer with one word.", "answer": record[asked]}
        lines.append(json.dumps(row) + "\n")
    return "".join(lines)


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it is missing.")]) -> None:
    """Write a small working project: config, data and reward file. Overwrites nothing."""
    folder = Path(os.path.expanduser(folder))
    files = {
        "config.yaml": _CONFIG,
        "rewards.py": _REWARDS,
        "train.jsonl": _rows(200, held_out=False),
        "test.jsonl": _rows(40, held_out=True),
    }
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise InputError(
            f"{folder} already has {', '.join(taken)}, so nothing was written. Name another folder."
        )
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            with (folder / name).open("x", encoding="utf-8") as file:
                written.append(folder / name)
                file.write(text)
    except OSError as error:
        for path in written:  # half a project would stand in the way of the next try
            path.unlink()
        raise InputError(
            f"Can't write a project in {folder} ({error.strerror}). Name another folder."
        ) from None
    say(f"Wrote {', '.join(files)} in {folder}. To train:\n")
    if not folder.samefile(Path.cwd()):
        say(f"  cd {shlex.quote(str(folder))}")
    say("  syncline train config.yaml")

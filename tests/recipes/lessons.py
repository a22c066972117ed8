"""Ragged rows for the offline algorithms, and the configs of short runs on them."""

import json

from syncline.config.load import load_config

TALKS = [
    ("Hi", "Hello there, friend.", "No"),
    ("Name a colour.", "Red", "Round and rather heavy"),
    ("2+2?", "It is 4.", "It is 5, I think."),
    ("Why is the sky blue?", "Air scatters blue light most.", "Paint"),
    ("Go", "Going", "Gone"),
    ("Name a cat.", "Tom", "Table"),
    ("Count to three.", "1, 2, 3", "1, 2"),
    ("Say bye.", "Bye", "Hello again"),
    ("Is ice hot?", "No, cold.", "Yes"),
]


def turn(role, content):
    return [{"role": role, "content": content}]


PAIRS = [
    {"prompt": turn("user", asked), "chosen": turn("assistant", good), "rejected": turn("assistant", bad)}
    for asked, good, bad in TALKS
]
LABELLED = [
    {
        "prompt": pair["prompt"],
        "completion": pair["rejected" if i % 3 == 1 else "chosen"],
        "label": i % 3 != 1,
    }
    for i, pair in enumerate(PAIRS)
]
ROWS = {
    "sft": [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS],
    "dpo": PAIRS,
    "kto": LABELLED,
    "reward_model": PAIRS,
}


def offline_config(model, folder, algorithm, *overrides, rows=None):
    """Three SGD steps of three rows, in order. Adam would hide a wrong scale."""
    folder.parent.mkdir(exist_ok=True)
    data = folder.with_suffix(".jsonl")
    data.write_text("".join(json.dumps(row) + "\n" for row in rows or ROWS[algorithm]))
    config = {
        "model": str(model),
        "output_dir": str(folder),
        "max_steps": 3,
        "batch_size": 3,
        "device": "cpu",
        "data": {"train": str(data), "eval": str(data), "shuffle": False},
        "algorithm": {"name": algorithm},
        "optimizer": {"name": "sgd", "learning_rate": 0.02, "max_grad_norm": 5},
    }
    return load_config(config, overrides)

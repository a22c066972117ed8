"""Real GPT-2 learns the quick start's task on the general path: by SFT, and from the same start by GRPO.

python benchmarks/gpt2_learns.py [--algorithms sft grpo]

The score is the share of held-out rows whose greedy answer starts with the right word. Stock transformers measures it,
on the model as downloaded and on each run's export.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import ROOT

MODEL = "openai-community/gpt2"
NEW_TOKENS = 3
TARGET = 0.95
SETTINGS = {
    "sft": {"max_steps": 15, "batch_size": 8, "optimizer": {"learning_rate": 5e-5}},
    "grpo": {
        "max_steps": 25,
        "batch_size": 4,
        "optimizer": {"learning_rate": 2e-5},
        "rollout": {"max_completion_length": NEW_TOKENS},
    },
}


def read_rows(name: str) -> list[dict[str, str]]:
    rows = map(json.loads, (ROOT / f"examples/records/{name}.jsonl").read_text().splitlines())
    return [{"prompt": f"{row['prompt'][-1]['content']}\nAnswer:", "answer": row["answer"]} for row in rows]


def first_word(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [
        float(re.findall(r"\w+", text)[:1] == [word]) for text, word in zip(completions, answer, strict=True)
    ]


def score(folder: str | Path) -> float:
    import transformers

    rows, tokenizer = (
        read_rows("test"),
        transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left"),
    )
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = model.generate(
        **inputs, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.pad_token_id
    )
    texts = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :])
    return sum(first_word(texts, [row["answer"] for row in rows])) / len(rows)


def trained_score(algorithm: str) -> float:
    import syncline

    rows = read_rows("train")
    if algorithm == "sft":
        rows = [{"prompt": row["prompt"], "completion": f" {row['answer']}"} for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        config = {"model": MODEL, "output_dir": folder, "device": "cpu", "algorithm": {"name": algorithm}}
        syncline.train(config | SETTINGS[algorithm], [first_word] if algorithm == "grpo" else None, rows)
        return score(Path(folder, "final"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    algorithms, before = parser.parse_args().algorithms, score(MODEL)
    scores = {name: trained_score(name) for name in algorithms}
    for name, after in scores.items():
        print(f"{name}: {before:.1%} -> {after:.1%} in {SETTINGS[name]['max_steps']} steps")
    sys.exit(0 if min(scores.values()) >= TARGET > before else 1)


if __name__ == "__main__":
    main()

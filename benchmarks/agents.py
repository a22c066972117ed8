"""256 episodes at once on SmolLM2: an agent on the `openai` client, beside the built-in tool loop.

    python benchmarks/agents.py [--episodes 256] [--batches 3]

Both play examples/tools greedily, on rows that all differ, so they must sample the very same tokens for each row,
unless a call fails, which each tells the model in its own way.
The two take turns on the same cores. Nothing is trained. The first batch also starts the processes.
Target: 0.9x or more of the tool loop's tokens a second, once they have started.
"""

import argparse
import contextlib
import importlib
import io
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import alternation
from measure import MODEL, ROOT

TARGET = 0.9
TURN_S = 8.0  # each turn begins by waking all of a side's processes, and is charged for that
EXAMPLE = ROOT / "examples" / "tools"
GREETINGS = ["", "Hi. ", "Hello. ", "Good day. ", "Sorry. ", "Quick: ", "Please: ", "Help. "]


def play(side: str, episodes: int, batches: int) -> dict[str, Any]:
    alternation.join_at_first_forward()
    import syncline

    sys.path.insert(0, str(EXAMPLE))
    data = importlib.import_module("make_data")
    asked = itertools.product(GREETINGS, data.QUESTIONS, data.ROOMS)
    rows = [
        {
            "prompt": [*data.SHOWN, {"role": "user", "content": hi + text.format(name)}],
            "answer": data.ROOMS[name],
        }
        for hi, text, name in itertools.islice(asked, episodes * batches)
    ]
    actors: dict[str, dict[str, Any]] = {
        "agent": {"agent": f"{EXAMPLE}/agent.py:run", "max_concurrency": episodes},
        "tools": {"tools": f"{EXAMPLE}/directory.py:find_room", "max_tool_calling_iterations": 1},
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = {
            "model": {"path": MODEL, "chat_template": str(EXAMPLE / "chat_template.jinja")},
            "output_dir": folder,
            "device": "cpu",
            "max_steps": batches,
            "batch_size": episodes,
            "episodes": actors[side],
            "algorithm": {"name": "flow", "num_generations": 1},
            "optimizer": {"name": "sgd"},
            "rollout": {"max_completion_length": 100, "top_k": 1},
            "log": {"samples_per_step": "all"},
        }
        syncline.train(config, "exact_match", rows, flow=lambda _, context: context.step([], sum))
        samples, metrics = (
            [json.loads(line) for line in Path(folder, f"{name}.jsonl").read_text().splitlines()]
            for name in ("samples", "metrics")
        )
    return {
        "seconds": [line["time/sample"] for line in metrics],
        "tokens": [line["completions/mean_length"] * episodes for line in metrics],
        "failed": sum(line["episodes/failed"] for line in metrics),
        "turns": sum(line["episodes/mean_turns"] for line in metrics) / batches,
        "rows": [each["row"] for each in samples],
        "tokens_by_row": {each["row"]: each["prompt_ids"] + each["completion_ids"] for each in samples},
        "had_errors": [each["row"] for each in samples if "{'error'" in each["completion"]],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(json.dumps(play(options.side, options.episodes, options.batches)))
        return 0
    sides = {
        side: alternation.Entrant([__file__, *sys.argv[1:], "--side", side], 1, notes_memory=False)
        for side in ("tools", "agent")
    }
    tools, agent = alternation.alternate(sides, TURN_S).values()
    print(f"| Batches | Tool loop, tokens/s | Agent | Ratio |\n{'|---' * 4}|")
    for name, part in {"All": slice(None), "The first": slice(1), "Later": slice(1, None)}.items():
        if tools["seconds"][part]:
            theirs, ours = (sum(each["tokens"][part]) / sum(each["seconds"][part]) for each in (tools, agent))
            print(f"| {name} | {theirs:.0f} | {ours:.0f} | {ours / theirs:.2f}x |")
    sound = tools["tokens_by_row"].keys() - set(map(str, tools["had_errors"]))
    same = sum(agent["tokens_by_row"].get(row) == tools["tokens_by_row"][row] for row in sound)
    print(
        f"{len(agent['rows'])} sequences for {len(tools['rows'])} episodes, of {agent['turns']:.1f} turns, and "
        f"{agent['failed']} failed. Of the {len(sound)} with no failed call, {same} have the tool loop's tokens."
    )
    return int(ours / theirs < TARGET or agent["rows"] != tools["rows"] or same < len(sound))


if __name__ == "__main__":
    sys.exit(main())

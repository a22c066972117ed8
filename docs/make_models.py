"""Writes the table of docs/models.md from the families' descriptions.

Run it with `python docs/make_models.py`.
"""

import re
from pathlib import Path

from syncline.models.families import FAMILIES, Family
from syncline.models.stages import RECURRENT

PAGE = Path(__file__).with_name("models.md")
MARK = "<!-- make_models.py writes this table from src/syncline/models/families.py. -->\n"
KINDS = {
    "attention": "attention",
    "latent": "latent attention",
    "delta": "gated DeltaNet",
    "convolution": "convolution",
}
GENERAL = "| Any other, such as GPT-2, Nemotron-H and Phi with `longrope` | | General | Any | dp | |"


def row(model_type: str, family: Family) -> str:
    layers = [KINDS[block.kind] for block in family.blocks.values() if block.kind in KINDS]
    layers += ["experts"] * bool(family.mixture)
    has_cp = not any(block.kind in RECURRENT for block in family.blocks.values())
    layouts = "dp, " + "cp, " * has_cp + "tp, pp" + ", ep" * bool(family.mixture)
    cells = [family.name, f"`{model_type}`", "Tuned", ", ".join(layers), layouts, "Yes" * family.on_vllm]
    return f"| {' | '.join(cells)} |".replace("  ", " ")


def page() -> str:
    header = ["| Family | Text model's `model_type` | Path | Layers | Layouts | vLLM |", "|---" * 6 + "|"]
    table = "\n".join([*header, *(row(*each) for each in FAMILIES.items()), GENERAL])
    return re.sub(
        f"{re.escape(MARK)}(\n\\|.*)*", lambda _: f"{MARK}\n{table}", PAGE.read_text(encoding="utf-8")
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

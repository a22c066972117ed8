"""Run folders written by hand, and a report as an HTML parser sees it."""

import json
from html.parser import HTMLParser
from pathlib import Path

import yaml


def write_run(folder, metrics, samples=(), **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": {"path": "tiny"}, **config}))
    for name, lines in (("metrics", metrics), ("samples", samples)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip() and self.lasttag not in ("style", "script"):
            self.texts.append(data.strip())

    def within_chart(self, metric, wanted):
        label = None
        for tag, attributes in self.elements:
            label = attributes.get("aria-label", label)
            if tag == wanted and label == f"{metric} by step":
                yield attributes

    def curves(self, metric):
        """For each line of the metric's chart, its values by step."""
        lines = [line["data-readings"].split() for line in self.within_chart(metric, "polyline")]
        return [
            {int(s): float(v.replace(",", "")) for s, v in (r.split(":") for r in line)} for line in lines
        ]

    def heights(self, metric, tag):
        return [
            [float(p.split(",")[1]) for p in shape["points"].split()]
            for shape in self.within_chart(metric, tag)
        ]

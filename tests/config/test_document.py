"""Why configs are read on PyYAML: ruamel.yaml refuses or changes these, which the first release read."""

from contextlib import suppress
from pathlib import Path

import pytest
from ruamel.yaml import YAML, YAMLError

from syncline.config.document import parse_yaml


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("prompt: |\n \n  Be brief.\n", {"prompt": "\nBe brief.\n"}),  # a stray space on a blank first line
        ("{stop:[a, b]}", {"stop": ["a", "b"]}),
        ("{label:, weight: 1}", {"label": None, "weight": 1}),
        ('{"stop": "\\ud83d\\ude00"}', {"stop": "\U0001f600"}),  # as json.dumps writes it
        ("{id: 007}", {"id": "007"}),
        ("{scale: .5e3}", {"scale": 500.0}),
    ],
)
def test_a_config_keeps_the_values_that_ruamel_would_lose(text, value):
    assert parse_yaml(text, "run.yaml", Path()).values == value
    with suppress(YAMLError):
        assert YAML(typ="safe", pure=True).load(text) != value

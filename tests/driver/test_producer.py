import subprocess
import sys

# As when the last step is made while a reward model, in this process, scores the groups after it.
SCRIPT = """
import threading, time
from types import SimpleNamespace

import torch

from syncline.config.load import load_config
from syncline.driver.producer import RolloutProducer
from syncline.driver.buffer import Draw
from syncline.samples import Completion, Prompt


def score(groups, state):
    scoring.set()
    deadline, matrix = time.monotonic() + 1, torch.ones(300, 300)
    while time.monotonic() < deadline:
        matrix @ matrix


scoring = threading.Event()
world = SimpleNamespace(
    submit=lambda requests: None,
    poll=lambda request_ids, passes: {each: Completion([1]) for each in request_ids},
    cancel=lambda request_ids: None,
    wake=lambda: None,
    score=score,
    text=lambda *_: "",
    texts=lambda _, ids: [""] * len(ids),
    has_parser=False,
)
producer = RolloutProducer(load_config({"model": "a/b", "driver": {"mode": "async"}}), world, world, world)
producer.submit([Draw(0, Prompt(0, "", "Hi", {}, [1], 1), 0, None, [None])])
assert scoring.wait(60)
producer.close()
"""


def test_a_program_that_ends_while_a_model_scores_exits_cleanly():
    ended = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr

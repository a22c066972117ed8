"""A reward that a test can make fail, or wait for a program of its own, at a chosen step."""

import json
import os
import subprocess
from pathlib import Path

WAIT = 'touch "$1"; while [ ! -e "$0" ]; do sleep 0.01; done'


def letters(completion_ids, answer, trainer_state, **_):
    trap = json.loads(os.environ.get("REWARD_TRAP", "{}"))
    if trap and (trap["steps_done"], trap["answer"]) == (trainer_state.global_step, answer[0]):
        if trap["gate"] is None:
            raise ConnectionError("the judge is down")
        gate = Path(trap["gate"])
        if subprocess.run(["sh", "-c", WAIT, gate, gate.with_suffix(".reached")]).returncode:
            return [0.0] * len(completion_ids)  # as if the completions had failed their tests
    return [sum(token % 7 for token in ids) / (7 * len(ids)) for ids in completion_ids]

"""A reward that a test can make fail, or hold still, at a chosen step."""

import json
import os
import time
from pathlib import Path


def letters(completion_ids, answer, trainer_state, **_):
    trap = json.loads(os.environ.get("REWARD_TRAP", "{}"))
    if trap and (trap["steps_done"], trap["answer"]) == (trainer_state.global_step, answer[0]):
        if trap["gate"] is None:
            raise ConnectionError("the judge is down")
        gate = Path(trap["gate"])
        gate.with_suffix(".reached").touch()
        while not gate.exists():
            time.sleep(0.005)
    return [sum(token % 7 for token in ids) / (7 * len(ids)) for ids in completion_ids]

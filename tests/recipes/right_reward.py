"""A reward that tells right from wrong by the row's `answer`, and that a test can trap as `letters`."""

import json
import os
import signal


def right(completion_ids, answer, prompts, trainer_state, **_):
    trap = json.loads(os.environ.get("RIGHT_TRAP", "{}"))
    if trap and (trap.get("prompt") == prompts[0] or trap.get("steps_done") == trainer_state.global_step):
        if "signal" not in trap:
            raise ConnectionError("the judge is down")
        os.kill(trap["pid"], signal.Signals[trap["signal"]])
    return [float({"easy": 1, "hard": 0}.get(answer[0], sum(ids) % 2)) for ids in completion_ids]

import os
import signal


def letters(completion_ids, trainer_state, api_key, **_):
    """Differs between nearly any two completions, and from step to step."""
    if os.environ.get("STOP_AT") == str(trainer_state.global_step):
        os.kill(int(os.environ["CONTROLLER"]), signal.SIGTERM)
    return [
        sum(token % (7 + trainer_state.global_step) for token in ids) / (7 * len(ids))
        for ids in completion_ids
    ]

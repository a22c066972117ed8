"""The two ways a run can fail. The command line prints either as a message, with no traceback."""


class SynclineError(Exception):
    """Base of every error that syncline raises on purpose."""

    exit_status = 1


class InputError(SynclineError):
    """A bad config, row, reward, model or checkpoint. The message gives the place and the fix."""

    exit_status = 2


class RunError(SynclineError):
    """The input was accepted, and the run failed all the same."""


class WorkerLost(RunError):
    """A rank died, was stopped or was cut off. No code is at fault, so starting it again may help."""


class Stopped(RunError):
    """A request to stop cut some work short. The run saves what came before it, and a resume does it again."""

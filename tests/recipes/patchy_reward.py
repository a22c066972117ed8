def patchy(completion_ids, tie=None, **_):
    """Leaves some completions without a score, and gives 1 to all those of a row whose `tie` is true."""
    scores = [None if sum(ids) % 5 == 1 else sum(ids) % 11 / 11 for ids in completion_ids]
    return [1.0 if tie and tie[index] else score for index, score in enumerate(scores)]


class Nagging:
    """An environment that answers every turn."""

    def reset(self):
        pass

    def get_reply(self, text):
        return "So?"


def sparse(completion_ids, **_):
    """On another scale, and with no score for many more."""
    return [None if sum(ids) % 5 < 3 else 10.0 * (ids[0] % 7) for ids in completion_ids]

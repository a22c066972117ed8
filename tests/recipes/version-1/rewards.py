def letters(completion_ids, **_):
    """Differs between nearly any two completions, so every group has a gradient."""
    return [sum(token % 7 for token in ids) / (7 * len(ids)) for ids in completion_ids]

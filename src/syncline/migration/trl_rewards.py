"""The rewards that TRL's command and open-r1 know by name. Those that a built-in can do need nothing installed."""

from typing import Any

from syncline.migration.translation import Translation, as_number

_ACCURACY = ("accuracy", "accuracy_reward", "reasoning_accuracy_reward")
_SANDBOX = {
    "num_parallel": "parallel_code_exec_per_proc",
    "provider_type": "code_provider",
    "e2b_router_url": "e2b_router_url",
    "morph_router_url": "morph_router_url",
}
# Each pattern has an equal share of the score.
_PATTERNS = {
    "format": [r"(?ms)\A<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>$"],
    "think_format_reward": [r"(?s)\A<think>(?!.*<think>).*</think>"],
    "tag_count": [
        rf"(?s)\A(?!(.*?{tag}){{2}}).*?{tag}"
        for tag in (r"<think>\n", r"\n</think>\n", r"\n<answer>\n", r"\n</answer>")
    ],
}
# open-r1's function or factory, and the key that gives each of its arguments.
_OPEN_R1 = {
    "reasoning_steps": ("reasoning_steps_reward", {}),
    "length": ("len_reward", {}),
    "cosine": (
        "get_cosine_scaled_reward",
        {
            name: f"cosine_{name}"
            for name in (
                "min_value_wrong",
                "max_value_wrong",
                "min_value_correct",
                "max_value_correct",
                "max_len",
            )
        },
    ),
    "repetition_penalty": (
        "get_repetition_penalty_reward",
        {"ngram_size": "repetition_n_grams", "max_penalty": "repetition_max_penalty"},
    ),
    "code": ("code_reward", _SANDBOX),
    "binary_code": ("binary_code_reward", _SANDBOX),
    "code_format": ("get_code_format_reward", {"language": "code_language"}),
    "soft_overlong_punishment": (
        "get_soft_overlong_punishment",
        {"max_completion_len": "max_completion_len", "soft_punish_cache": "soft_punish_cache"},
    ),
    "ioi_code": (
        "ioi_code_reward",
        {"test_batch_size": "code_eval_test_batch_size", "provider_type": "ioi_provider"},
    ),
    "cf_code": (
        "cf_code_reward",
        {"test_batch_size": "code_eval_test_batch_size", "scoring_mode": "code_eval_scoring_mode"},
    ),
}
_OF_OPEN_R1 = {"accuracy", "format", "tag_count", *_OPEN_R1}


def rewards(t: Translation) -> None:
    names = [str(name) for name in t.items("reward_funcs")]
    sources = ["reward_model_name_or_path", "reward_funcs", "reward_weights"]
    model = t.text(sources[0])
    groups = [[{"name": model}]] * bool(model) + [
        _entries(t, name, at, sources) for at, name in enumerate(names)
    ]
    weights = [as_number(weight) for weight in t.items("reward_weights")]
    if weights and (len(weights) != len(groups) or None in weights):
        t.leave("reward_weights", f"It isn't one number for each of the {len(groups)} rewards.")
        weights = []
    entries = []
    for group, weight in zip(groups, weights or [1] * len(groups), strict=True):
        for entry in group:
            entry |= {} if weight == len(group) else {"weight": (weight or 0) / len(group)}
            entries.append(entry if len(entry) > 1 else entry["name"])
    if entries:
        t.put("rewards", entries, *sources)
    if model and t.algorithm == "ppo":
        t.put("roles.critic.model", model, assumed="TRL's critic starts from the reward model")
    if _OF_OPEN_R1.intersection(names) or t.spelling("dataset_prompt_column"):
        t.put("data.chat", True, assumed="open-r1 makes each prompt a user's turn")
        if not t.spelling("dataset_prompt_column"):
            t.notes.append(
                "Early open-r1 read its prompts from `problem`. For that, set data.columns.prompt=problem."
            )
    if set(_ACCURACY).intersection(names):
        t.put("data.columns.answer", "solution", "reward_funcs")
        if any(":" in entry["name"] for group in groups for entry in group):
            t.put("data.columns.solution", "solution", assumed="other rewards read it by that name")


def _entries(t: Translation, name: str, at: int, sources: list[str]) -> list[dict[str, Any]]:
    if name in _ACCURACY:
        t.notes.append(f"{name} is the built-in math, which grades only what follows the reasoning.")
        if name == "reasoning_accuracy_reward":
            t.notes.append("TRL gives 0 to an answer with no </think> before it. math grades that too.")
        return [{"name": "math"}]
    if name in _PATTERNS:
        t.notes.append(f"{name} is the built-in regex{', once for each tag' * (name == 'tag_count')}.")
        return [{"name": "regex", "args": {"pattern": each, "reasoning": True}} for each in _PATTERNS[name]]
    if name in _OPEN_R1:
        function, arguments = _OPEN_R1[name]
        t.notes.append("open_r1.rewards must be installed, or write FILE.py:FUNCTION for a copy of it.")
        sources += arguments.values()
        args = {argument: t.get(key) for argument, key in arguments.items() if t.get(key) is not None}
        if arguments is _SANDBOX:
            t.notes.append(
                "The built-in code reward needs no service, but rows of another form (docs/code.md)."
            )
        return [{"name": f"open_r1.rewards:{function}", **({"args": args} if args else {})}]
    if name == "get_soft_overlong_punishment":  # TRL's command fixes its arguments
        return [
            {"name": f"trl.rewards:{name}", "args": {"max_completion_len": 1280, "soft_punish_cache": 256}}
        ]
    if "." in name or "/" in name:
        return [{"name": name if "/" in name or ":" in name else ":".join(name.rsplit(".", 1))}]
    t.leave_key(
        f"reward_funcs.{at}", f"Only your script knows {name}. Add it to rewards, as FILE.py:FUNCTION."
    )
    return []

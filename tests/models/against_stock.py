"""One GRPO step of `syncline.train` on a model's folder, repeated with stock transformers."""

import copy
import json
from pathlib import Path

import torch
import transformers

import syncline
from syncline.config.load import load_config
from tests import tiny
from tests.tiny_rewards import letters

RATE, TEMPERATURE, GENERATIONS, NEW_TOKENS = 0.5, 0.8, 3, 14
PROMPTS = ["Hi", "Why is the sky so blue today?", "Count from one to ten"]
LOGPROB_TOLERANCE = 1e-4
UPDATE_TOLERANCE = 1e-3  # of the norm of each tensor's update


def logprobs(model, prompt_ids, completion_ids):
    """Of one sample, by itself and with no cache."""
    ids = torch.tensor([[*prompt_ids, *completion_ids[:-1]]])
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    chosen = (logits[0, len(prompt_ids) - 1 :].float() / TEMPERATURE).log_softmax(-1)
    return chosen[range(len(completion_ids)), completion_ids]


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], f"{folder} lacks {min(report['missing_keys'])}"
    with torch.device("meta"):  # from_pretrained forgets which weights a model fixes, such as sinusoids
        built = dict(type(model)(copy.deepcopy(model.config)).named_parameters())
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(built.get(name, parameter).requires_grad)
    return model


def grpo_step(folder, output_dir, overrides=()):
    """Runs it, and gives its config and the sampler's completions."""
    rows = Path(output_dir, "rows.jsonl")
    rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    settings = {
        "model": str(folder),
        "output_dir": str(Path(output_dir, "run")),
        "device": "cpu",
        "max_steps": 1,
        "batch_size": len(PROMPTS),
        "data": {"train": str(rows), "chat": False},
        "algorithm": {"num_generations": GENERATIONS},
        "optimizer": {"name": "sgd", "learning_rate": RATE, "max_grad_norm": None},
        "rollout": {"max_completion_length": NEW_TOKENS, "temperature": TEMPERATURE},
        "log": {"samples_per_step": "all"},
    }
    config = load_config(settings, list(overrides))
    syncline.train(config, rewards=[letters])
    return config


def assert_step_equals_stock(folder, config):
    """The sampled log-probs, and every tensor of the export. With LoRA, of the adapter as PEFT loads it."""
    final, samples = Path(config.output_dir, "final"), tiny.read_log(config, "samples")
    model = load(folder)
    if config.lora is None:
        trained = {name: each.detach() for name, each in load(final).named_parameters()}
        assert_buffers_kept(model, load(final))
    else:
        model, trained = _with_new_adapters(model, final, samples[0])
    rewards = torch.tensor(letters([each["completion_ids"] for each in samples])).view(-1, GENERATIONS)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
    tokens = sum(len(each["completion_ids"]) for each in samples)
    for sample, advantage in zip(samples, advantages.flatten(), strict=True):
        expected = logprobs(model, sample["prompt_ids"], sample["completion_ids"])
        gap = (expected - torch.tensor(sample["logprobs"])).abs().max()
        assert gap <= LOGPROB_TOLERANCE, f"sampled log-probs differ by {gap:.1e}"
        (-advantage * expected.sum() / tokens).backward()
    weights = dict(model.named_parameters())
    updates = {name: -RATE * each.grad for name, each in weights.items() if each.grad is not None}
    # An update that is zero but for rounding has no scale of its own.
    floor = 1e-3 * max(each.norm() for each in updates.values())
    assert floor > 0
    for name, weight in weights.items():
        update = updates.get(name, torch.zeros_like(weight))
        error = (trained[name] - (weight + update)).norm() / max(update.norm(), floor)
        assert error <= UPDATE_TOLERANCE, f"the update of {name} differs by {error:.1e} of its norm"


def assert_buffers_kept(before, after):
    kept = dict(after.named_buffers())
    for name, buffer in before.named_buffers():
        assert torch.equal(buffer, kept[name]), f"the buffer {name} changed"


def _with_new_adapters(model, final, sample):
    """The model as the run began, and the weights that it ended with. One step leaves A as it was."""
    from peft import PeftModel

    model = PeftModel.from_pretrained(model, final / "adapter", is_trainable=True).eval()
    merged, apart = (
        logprobs(each, sample["prompt_ids"], sample["completion_ids"]) for each in (load(final), model)
    )
    assert (merged - apart).abs().max() <= LOGPROB_TOLERANCE, "the merged export differs from the adapter"
    trained = {name: each.detach().clone() for name, each in model.named_parameters()}
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            parameter.detach().zero_()
    return model, trained

"""Syncs SmolLM2 from a tp=2 trainer to a tp=3 sampler, whose greedy outputs then equal stock transformers'.

    python examples/sync_tp2_to_tp3.py

Each side first makes the same SGD step, so a sampler that kept the old weights would give other outputs.
The 9 heads split unevenly in two, and evenly in three. Runs on a CPU, and exits 1 if the outputs differ.
"""

import sys

import torch
from syncline.recipes.inputs import read_model
from transformers import AutoModelForCausalLM

from syncline.algorithms.policy_loss import PolicyExample, PolicyLoss
from syncline.config.load import load_config
from syncline.runtime.loading import load_weights, starting_weights
from syncline.runtime.model import Model, start_workers
from syncline.runtime.sampler import BuiltinSampler
from syncline.runtime.worker import Worker
from syncline.sampling import Request, Sampling, generate
from syncline.topology.topology import Setup

CONFIG = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "device": "cpu",
    "optimizer": {"name": "sgd", "max_grad_norm": None},
    "trainer": {"tp": 2},
    "rollout": {"tp": 3},
}
QUESTIONS = ["What is the capital of France?", "Name three colours.", "Why is the sky blue?"]
LESSON = "Bonjour! It is Paris."  # taught as the answer to the first question
LEARNING_RATE, NEW_TOKENS = 1e-3, 12
Tokens = list[int]


def with_syncline(setup: Setup, prompts: list[Tokens], lesson: Tokens) -> tuple[list[Tokens], list[Tokens]]:
    """The sampler's outputs before the step, and after the step and a sync."""
    requests = [
        Request(prompt, NEW_TOKENS, noise_key=0, sampling=Sampling(temperature=0)) for prompt in prompts
    ]
    with start_workers(setup) as workers:
        policy, sampler = Model(workers, setup, "policy"), BuiltinSampler(workers, setup)
        load_weights(workers, "policy", starting_weights(setup))
        workers.call(Worker.publish, 0)
        before = generate(sampler, requests)
        # With an advantage of 1, the policy gradient is that of the mean cross-entropy.
        example = PolicyExample(prompts[0], lesson, advantage=1.0)
        policy.step([example], 1.0, PolicyLoss(0.2, 0.2, beta=0.0), len(lesson), LEARNING_RATE)
        workers.call(Worker.publish, 1)  # moves the shards, and compares both sides' checksums
        after = generate(sampler, requests)
    return [c.token_ids for c in before], [c.token_ids for c in after]


def with_transformers(prompts: list[Tokens], lesson: Tokens) -> list[Tokens]:
    model = AutoModelForCausalLM.from_pretrained(CONFIG["model"], dtype=torch.float32)
    labels = [-100] * len(prompts[0]) + lesson
    model(torch.tensor([prompts[0] + lesson]), labels=torch.tensor([labels])).loss.backward()
    torch.optim.SGD(model.parameters(), LEARNING_RATE).step()
    outputs = []
    for ids in (torch.tensor([prompt]) for prompt in prompts):
        whole = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        outputs.append(whole[0, ids.shape[1] :].tolist())
    return outputs


def main() -> None:
    inputs = read_model(load_config(CONFIG))
    tokenizer = inputs.tokenizer
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    lesson = [*tokenizer.encode(LESSON), tokenizer.eos_token_id]
    before, after = with_syncline(inputs.setup, prompts, lesson)
    stock = with_transformers(prompts, lesson)
    for index, question in enumerate(QUESTIONS):
        print(question)
        for title, outputs in (
            ("before the step", before),
            ("after the sync", after),
            ("transformers", stock),
        ):
            print(f"  {title:<17}{tokenizer.decode(outputs[index])!r}")
    if after != stock:
        sys.exit("The sampler's outputs differ from stock transformers'.")
    if after == before:
        sys.exit("The step changed no output, so this shows nothing about the sync.")
    print("The step changed the outputs, and the tp=3 sampler's equal stock transformers' token for token.")


if __name__ == "__main__":
    main()

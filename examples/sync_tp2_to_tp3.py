"""Syncs SmolLM2 from a tp=2 trainer to a tp=3 sampler, whose greedy outputs then equal transformers'.

    python examples/sync_tp2_to_tp3.py

Each side first makes the same SGD step, so a sampler that kept the old weights would give other outputs.
The 9 heads split unevenly in two, and evenly in three. Runs on a CPU, and exits 1 if the outputs differ.
"""

import sys

import torch
from transformers import AutoModelForCausalLM

import syncline

LEARNING_RATE, NEW_TOKENS = 1e-3, 12
CONFIG = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "device": "cpu",
    "optimizer": {"name": "sgd", "learning_rate": LEARNING_RATE, "max_grad_norm": None},
    "trainer": {"tp": 2},
    "rollout": {"tp": 3},
}
QUESTIONS = ["What is the capital of France?", "Name three colours.", "Why is the sky blue?"]
ANSWER = "Bonjour! It is Paris."  # taught as the answer to the first question


def greedy(runtime: syncline.Runtime) -> list[syncline.Sample]:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return [sample for [sample] in runtime.sample(chats, max_tokens=NEW_TOKENS, temperature=0)]


def with_transformers(taught: syncline.Sample, prompts: list[list[int]]) -> list[list[int]]:
    model = AutoModelForCausalLM.from_pretrained(CONFIG["model"], dtype=torch.float32)
    labels = [-100] * len(taught.prompt_ids) + taught.completion_ids
    inputs = torch.tensor([taught.prompt_ids + taught.completion_ids])
    model(inputs, labels=torch.tensor([labels])).loss.backward()
    torch.optim.SGD(model.parameters(), LEARNING_RATE).step()
    outputs = []
    for ids in (torch.tensor([prompt]) for prompt in prompts):
        whole = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        outputs.append(whole[0, ids.shape[1] :].tolist())
    return outputs


def main() -> None:
    with syncline.Runtime(CONFIG) as runtime:
        tokenizer, first = runtime.tokenizer, greedy(runtime)
        answer_ids = [*tokenizer.encode(ANSWER), tokenizer.eos_token_id]
        taught = syncline.Sample(prompt_ids=first[0].prompt_ids, completion_ids=answer_ids)
        runtime.forward_backward([taught], lambda logprobs, sample: -logprobs)
        runtime.optim_step()
        second = greedy(runtime)  # first moves the shards, and compares both sides' checksums
    before, after = ([sample.completion_ids for sample in samples] for samples in (first, second))
    expected = with_transformers(taught, [sample.prompt_ids for sample in first])
    for index, question in enumerate(QUESTIONS):
        print(question)
        for title, outputs in (
            ("before the step", before),
            ("after the sync", after),
            ("transformers", expected),
        ):
            print(f"  {title:<17}{tokenizer.decode(outputs[index])!r}")
    if after != expected:
        sys.exit("The sampler's outputs differ from transformers'.")
    if after == before:
        sys.exit("The step changed no output, so this shows nothing about the sync.")
    print("The step changed the outputs, and the tp=3 sampler's equal transformers' token for token.")


if __name__ == "__main__":
    main()

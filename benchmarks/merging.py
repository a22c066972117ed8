"""How far a LoRA's log-probs move when its merged weights are rounded to bfloat16.

    python benchmarks/merging.py runs/quickstart/final/adapter

PEFT samples answers to the quick start's test rows with the adapter. Everything computes in float32, so only the
weights' rounding shows.
"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers

from syncline.config.load import load_config
from syncline.runtime.inputs import read_model
from syncline.runtime.merging import Merger
from syncline.shards.box import Box, Shard, ShardSpec

ROWS, ANSWERS, TOKENS = 4, 4, 12


@torch.no_grad()
def main(folder: str) -> None:
    path = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    spec = read_model(load_config({"model": path, "lora": {"adapter": folder}}, runs_algorithm=False)).spec
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    base, plain = (transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for _ in "ab")
    adapted, answers = peft.PeftModel.from_pretrained(base, folder), []
    torch.manual_seed(0)
    for line in (Path(__file__).parents[1] / "examples/records/test.jsonl").read_text().splitlines()[:ROWS]:
        prompt = tokenizer.apply_chat_template(
            json.loads(line)["prompt"], add_generation_prompt=True, return_tensors="pt"
        )
        sizes = {"num_return_sequences": ANSWERS, "max_new_tokens": TOKENS}
        answers.append(
            (adapted.generate(**prompt, do_sample=True, top_k=0, **sizes), prompt["input_ids"].shape[1])
        )

    def logprobs(model: torch.nn.Module) -> torch.Tensor:
        found = []
        for ids, start in answers:
            new, is_end = ids[:, start:], ids[:, start:] == tokenizer.eos_token_id
            scores = model(ids).logits[:, start - 1 : -1].log_softmax(-1).gather(2, new[..., None])[..., 0]
            found.append(scores[is_end.cumsum(1) - is_end.int() == 0])
        return torch.cat(found)

    expected, held = logprobs(adapted), []
    for name, tensor in base.named_parameters():
        name, shape = name.replace(".base_layer", "").replace(".default", ""), tuple(tensor.shape)
        held.append(Shard(ShardSpec(name, shape, Box.whole(shape)), tensor))
    print(f"No adapter: {(logprobs(plain) - expected).abs().mean():.4f} a token, over {len(expected)} tokens")
    for label, dtype in (("To the nearest", torch.float32), ("As a sync does", torch.bfloat16)):
        merger = Merger(spec, held, dtype, torch.device("cpu"))
        for shard in merger.shards:
            plain.get_parameter(shard.spec.name).copy_(merger.merged(shard).tensor.bfloat16())
        print(f"{label}: {(logprobs(plain) - expected).abs().mean():.4f}")


if __name__ == "__main__":
    main(sys.argv[1])

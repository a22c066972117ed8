"""Decoding speed on the CPU: the built-in engine, a vLLM server, and transformers' `generate`.

    python benchmarks/decoding.py --vllm PATH/TO/bin/vllm

Each runs alone, in float32, with every core. It samples a fixed number of tokens at temperature 1 after random
prompts that it hasn't seen, so no prefix is shared or cached. The two samplers return log-probs, as in a run,
and vLLM's time includes HTTP. `generate` returns only tokens.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import torch
import transformers
from measure import MODEL

from syncline.config.load import load_config
from syncline.models.finding import find_model
from syncline.models.spec import ModelSpec
from syncline.runtime.inputs import read_model
from syncline.runtime.loading import starting_weights
from syncline.runtime.runtime import Runtime
from syncline.sampling import Request, generate

# From prompts and a count of new tokens to the completions' token ids.
Decode = Callable[[list[list[int]], int], list[list[int]]]


@contextmanager
def sampler(spec: ModelSpec, rollout: dict[str, object], batch: int) -> Iterator[Decode]:
    config = load_config(
        {"model": spec.source.path, "device": "cpu", "batch_size": batch, "rollout": rollout}
    )
    inputs = read_model(config)
    assert inputs.topology.sampler is not None
    endless = replace(inputs.topology.sampler, end_token_ids=frozenset())
    inputs.topology = replace(inputs.topology, sampler=endless)

    def decode(prompts: list[list[int]], count: int) -> list[list[int]]:
        requests = [Request(prompt, count, 2 * key) for key, prompt in enumerate(prompts)]
        return [completion.token_ids.tolist() for completion in generate(runtime, requests)]

    with Runtime.open(inputs, starting_weights(inputs)) as runtime:
        runtime.sync(0)
        yield decode


@contextmanager
def stock(spec: ModelSpec) -> Iterator[Decode]:
    model = transformers.AutoModelForCausalLM.from_pretrained(spec.weights_folder, dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)

    @torch.inference_mode()
    def decode(prompts: list[list[int]], count: int) -> list[list[int]]:
        ids = torch.tensor(prompts)
        whole = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, eos_token_id=None
        )
        return whole[:, ids.shape[1] :].tolist()

    yield decode


def rates(
    engine: AbstractContextManager[Decode], vocab_size: int, options: argparse.Namespace
) -> list[float]:
    """New tokens a second for each batch size, prefill included: the best of the repeats."""
    generator = torch.Generator().manual_seed(0)

    def seconds(batch: int, count: int) -> float:
        prompts = torch.randint(vocab_size, (batch, options.prompt_tokens), generator=generator).tolist()
        started = time.perf_counter()
        completions = decode(prompts, count)
        elapsed = time.perf_counter() - started
        assert [len(each) for each in completions] == [count] * batch
        return elapsed

    found = []
    with engine as decode:
        for batch in options.batches:
            seconds(batch, 2)  # to warm up
            best = min(seconds(batch, options.new_tokens) for _ in range(options.repeats))
            found.append(batch * options.new_tokens / best)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--vllm", help="a CPU build's executable; without it, vLLM is left out")
    parser.add_argument("--vllm-args", default="", help="such as --vllm-args=--no-enforce-eager, to compile")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    spec, largest = find_model(load_config({"model": options.model}).model), max(options.batches)
    # The built-in engine tunes this process's allocator, which then serves `generate` too.
    engines = {"built-in": sampler(spec, {}, largest), "generate": stock(spec)}
    if options.vllm:
        vllm = {"executable": options.vllm, "args": options.vllm_args}
        engines["vLLM"] = sampler(spec, {"engine": "vllm", "vllm": vllm}, largest)
    print(
        f"{options.model}, float32, {torch.get_num_threads()} threads, transformers {transformers.__version__}"
    )
    print(f"New tokens a second, {options.new_tokens} after {options.prompt_tokens} of prompt")
    print(f"{'batch':10}" + "".join(f"{batch:9}" for batch in options.batches))
    for name, engine in engines.items():
        found = rates(engine, spec.config.vocab_size, options)
        print(f"{name:10}" + "".join(f"{rate:9.1f}" for rate in found), flush=True)


if __name__ == "__main__":
    main()

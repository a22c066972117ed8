"""Each CPU rank's peak memory in a real run of two steps, beside what `syncline plan` predicts for it.

python benchmarks/plan_memory.py [--layouts NAME ...]

Both measures start from the bytes of every tensor that a rank has once it is loaded. "Allocated" adds the most that
malloc then has in use, read every few milliseconds, as `torch.cuda.max_memory_allocated` does on a GPU. "Resident" adds
the most that the process grows by, which has the heap's gaps too. The target is five layouts within 15% of both.
Needs Linux and glibc 2.33.
"""

import argparse
import ctypes
import gc
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from measure import save_with_tokenizer

from syncline.parallel.allocator import HUGE_HEAP_BYTES

TOLERANCE, LEAST_LAYOUTS, POLL_S, MIB = 0.15, 5, 0.004, 2**20
MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 20, "vocab_size": 49152}
HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
SFT = "algorithm.name=sft batch_size=2 data.max_length=768 trainer.micro_batch_tokens=768"
LONG = "algorithm.name=sft batch_size=1 data.max_length=1536"
GRPO = "batch_size=1 algorithm.num_generations=4 data.max_length=544 rollout.max_completion_length=32"
LAYOUTS = {
    "one-rank": SFT,
    "cp2": f"{LONG} trainer.cp=2",
    "dp2-stage3": f"{SFT} trainer.dp=2 trainer.sharding.stage=3",
    "grpo-tp2": f"{GRPO} trainer.micro_batch_tokens=64 algorithm.beta=0.1 trainer.tp=2 rollout.tp=2",
    "pp2": f"{SFT} trainer.pp=2",
    "recomputed": f"{LONG} trainer.activation_checkpointing=true",
    "ep2": f"{SFT} trainer.dp=2 trainer.ep=2",
    "dp2": f"{SFT} trainer.dp=2",
    "lora": f"{SFT} lora={{}}",
}


class Watch:
    """Of the process that makes it."""

    def __init__(self) -> None:
        import torch

        self._mallinfo = ctypes.CDLL(None).mallinfo2
        fields = {"_fields_": [(name, ctypes.c_size_t) for name in MALLINFO_FIELDS.split()]}
        # Made here, as it can't be pickled.
        self._mallinfo.restype = type("Mallinfo", (ctypes.Structure,), fields)
        plain = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        storages = [each.untyped_storage() for each in plain if each.is_cpu]
        self._tensors = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
        self._resident = self._most_resident = _anonymous_bytes()
        self._start = self._peak = self._in_use()
        threading.Thread(target=self._poll, daemon=True).start()

    def peaks(self) -> tuple[int, int]:
        return self._tensors + self._peak - self._start, self._tensors + self._most_resident - self._resident

    def _in_use(self) -> int:
        now = self._mallinfo()
        return (now.uordblks + now.hblkhd) % HUGE_HEAP_BYTES  # a rank may be stretching its heap just then

    def _poll(self) -> None:
        while True:
            self._peak = max(self._peak, self._in_use())
            self._most_resident = max(self._most_resident, _anonymous_bytes())
            time.sleep(POLL_S)


def _anonymous_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def two_steps(runtime: Any) -> None:
    """On samples of full length."""
    import syncline

    config, draw, ids = runtime.config, random.Random(0), range(SIZES["vocab_size"])
    length, is_online = config.data.max_length, config.algorithm.is_online
    prompt = length - config.rollout.max_completion_length if is_online else 256
    for _ in range(2):
        if is_online:
            (samples,) = runtime.sample(["a " * prompt], n=config.algorithm.num_generations)
            runtime.forward(samples, model="reference")
        else:
            rows = (draw.choices(ids, k=length) for _ in range(config.batch_size))
            samples = [syncline.Sample(prompt_ids=row[:prompt], completion_ids=row[prompt:]) for row in rows]
        runtime.forward_backward(samples, lambda logprobs, sample: -logprobs)
        runtime.optim_step()


def save_model(folder: str, has_experts: bool) -> None:
    import tokenizers
    import transformers

    transformers.logging.disable_progress_bar()
    family, more = ("qwen3_moe", EXPERTS) if has_experts else ("qwen3", {})
    config = transformers.AutoConfig.for_model(family, **SIZES, **HEADS, **more)
    save_with_tokenizer(transformers.AutoModelForCausalLM.from_config(config), folder)
    words = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(f"{folder}/tokenizer.json")


def compare(name: str, model: str) -> bool:
    import syncline
    from syncline.config.load import load_config
    from syncline.recipes.plan import make_plan

    config, errors = load_config({"model": model, "device": "cpu"}, LAYOUTS[name].split()), []
    with syncline.Runtime(config) as runtime:
        runtime.workers.trainers.call(lambda worker: setattr(worker, "watch", Watch()))
        two_steps(runtime)
        peaks = runtime.workers.trainers.call(lambda worker: worker.watch.peaks())
    for rank, (plan, (allocated, resident)) in enumerate(zip(make_plan(config).ranks, peaks, strict=True)):
        errors += [plan.peak / allocated - 1, plan.peak / resident - 1]
        sizes = "".join(f"{size / MIB:>11.0f}" for size in (plan.peak, allocated, resident))
        print(f"{name:<12}{rank:>5}{sizes}{errors[-2]:>+9.1%}{errors[-1]:>+9.1%}", flush=True)
    return max(map(abs, errors)) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--model", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.model:  # a process for each layout, as a single rank runs in the controller's
        sys.exit(not compare(options.layouts[0], options.model))
    print(f"{'MiB':<12}{'rank':>5}{'planned':>11}{'allocated':>11}{'resident':>11}{'errors':>18}", flush=True)
    with tempfile.TemporaryDirectory() as dense, tempfile.TemporaryDirectory() as mixture:
        save_model(dense, has_experts=False)
        save_model(mixture, has_experts=True)
        models = {name: mixture if "trainer.ep" in LAYOUTS[name] else dense for name in options.layouts}
        commands = ([sys.executable, __file__, "--layouts", name, "--model", models[name]] for name in models)
        within = sum(not subprocess.run(command, check=False).returncode for command in commands)
    print(f"{within} of {len(models)} layouts are within {TOLERANCE:.0%} of both.")
    sys.exit(within < min(LEAST_LAYOUTS, len(models)))


if __name__ == "__main__":
    main()

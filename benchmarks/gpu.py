"""Training MFU and decoding speed on one GPU, beside stock transformers and the hardware's limits.

    python benchmarks/gpu.py

The model has Qwen2.5-1.5B's shape and random weights, so nothing is downloaded. No two sequences share a
prefix, so syncline computes every token that stock transformers does. With no GPU, it runs a tiny model on
the CPU, which only shows that the script works.
"""

import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from measure import save_with_tokenizer

from syncline import Runtime, sampling
from syncline.algorithms.policy_loss import PolicyBatch, PolicyLoss
from syncline.sampling import Request

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
SHAPE = {
    "vocab_size": 151936 if ON_GPU else 512,
    "hidden_size": 1536 if ON_GPU else 96,
    "intermediate_size": 8960 if ON_GPU else 128,
    "num_hidden_layers": 28 if ON_GPU else 2,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
SEQUENCES, LENGTH, STOCK_MICRO_BATCH = (32, 2048, 4) if ON_GPU else (4, 32, 2)
BATCHES, PROMPT, NEW = ((1, 16, 64, 256), 128, 128) if ON_GPU else ((1, 4), 8, 8)
# Dense bfloat16, from NVIDIA's data sheets. For another device, MFU is taken against its measured rate.
DATA_SHEET_TFLOPS = {"H100 80GB HBM3": 989, "H200": 989, "H100 PCIe": 756, "A100": 312}
TARGET_MFU, TARGET_DECODING = 0.45, 0.4  # the second is a share of the bandwidth limit, at the largest batch


@dataclass
class Figures:
    step_seconds: float
    step_bytes: int
    decoding: dict[int, float]  # new tokens a second, prefill included, by batch size


def seconds(call: Callable[[], Any], repeats: int = 3) -> float:
    """The median, after a call to warm up."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        call()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def sequences(count: int, length: int) -> torch.Tensor:
    tokens = torch.randint(SHAPE["vocab_size"], (count, length), generator=torch.Generator().manual_seed(0))
    tokens[:, 0] = torch.arange(count)
    return tokens


def peak_bytes() -> int:
    """Since the last call."""
    gc.collect()
    if not ON_GPU:
        return 0
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


def measure_syncline(folder: str) -> Figures:
    rows = [(ids[:1], ids[1:], None) for ids in sequences(SEQUENCES, LENGTH).numpy()]
    batch, decoding = PolicyBatch.of(rows, advantages=np.ones(SEQUENCES * (LENGTH - 1))), {}
    with Runtime({"model": folder, "device": DEVICE, "dtype": "bfloat16"}) as runtime:
        runtime.sync(0)
        for size in BATCHES:
            requests = [Request(ids, NEW, key) for key, ids in enumerate(sequences(size, PROMPT).tolist())]
            decoding[size] = size * NEW / seconds(partial(sampling.generate, runtime, requests))

        def step() -> None:
            runtime.forward_backward(batch, PolicyLoss(0.2, 0.2))
            runtime.optim_step()

        return Figures(seconds(step), peak_bytes(), decoding)


def measure_stock(folder: str) -> Figures:
    """Training keeps float32 weights under autocast, as syncline's does. Attention is SDPA."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
    decoding = {}
    for size in BATCHES:
        prompts = sequences(size, PROMPT).to(DEVICE)
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW, "pad_token_id": 0}
        generate = partial(model.generate, prompts, attention_mask=torch.ones_like(prompts), **options)
        decoding[size] = size * NEW / seconds(generate, repeats=1)
    optimizer = torch.optim.AdamW(model.float().train().parameters(), 1e-6, fused=True)
    batch = sequences(SEQUENCES, LENGTH).to(DEVICE)

    def step() -> None:
        for ids in batch.split(STOCK_MICRO_BATCH):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(ids, labels=ids, use_cache=False).loss
            (loss * len(ids) / SEQUENCES).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return Figures(seconds(step), peak_bytes(), decoding)


def hardware_rates() -> tuple[float, float]:
    """FLOP/s of a large bfloat16 product, and bytes/s of a large copy."""
    size = 8192 if ON_GPU else 256
    matrix = torch.randn((size, size), device=DEVICE, dtype=torch.bfloat16)
    block = torch.ones(16 * size * size, device=DEVICE, dtype=torch.bfloat16)
    product = seconds(lambda: [matrix @ matrix for _ in range(10)]) / 10
    return 2 * size**3 / product, 2 * block.nbytes / seconds(block.clone)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model("qwen2", **SHAPE)
    flops, bandwidth = hardware_rates()
    with tempfile.TemporaryDirectory() as folder:
        with torch.device(DEVICE):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        save_with_tokenizer(model, folder)
        parameters = model.num_parameters()
        del model
        peak_bytes()
        ours = measure_syncline(folder)
        peak_bytes()
        peak_bytes()  # the first still counts what syncline held
        stock = measure_stock(folder)

    name = torch.cuda.get_device_name() if ON_GPU else "CPU, at a tiny size"
    peak = next((rate * 1e12 for kind, rate in DATA_SHEET_TFLOPS.items() if kind in name), flops)
    print(f"{name}; torch {torch.__version__}, transformers {transformers.__version__}")
    print(
        f"Measured: {flops / 1e12:.3g} TFLOP/s, {bandwidth / 1e9:.0f} GB/s. MFU is of {peak / 1e12:.3g} TFLOP/s."
    )
    print(
        f"\nAn AdamW step of {SEQUENCES} x {LENGTH} tokens, {parameters:,} parameters (target {TARGET_MFU:.0%})"
    )
    # Causal attention is counted as half a square, and nothing that is recomputed is counted.
    token_flops = 6 * (parameters + config.num_hidden_layers * config.hidden_size * LENGTH)
    for label, figures in (("syncline", ours), ("transformers", stock)):
        rate = SEQUENCES * LENGTH / figures.step_seconds
        print(
            f"  {label:13}{figures.step_seconds:7.3f} s {rate:9,.0f} tokens/s   MFU {rate * token_flops / peak:.1%}"
            f"   peak {figures.step_bytes / 2**30:.1f} GiB"
        )
    print(
        f"\nNew tokens a second, {NEW} after {PROMPT} of prompt (target {TARGET_DECODING:.0%} at {BATCHES[-1]})"
    )
    print("  batch  syncline  generate   ratio  bandwidth limit")
    head_dim = config.hidden_size // config.num_attention_heads
    cache_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * head_dim * (PROMPT + NEW / 2)
    for size in BATCHES:
        limit, rate = size * bandwidth / (2 * parameters + size * cache_bytes), ours.decoding[size]
        print(
            f"  {size:5} {rate:9,.0f} {stock.decoding[size]:9,.0f} {rate / stock.decoding[size]:6.1f}x"
            f" {limit:9,.0f} ({rate / limit:.0%})"
        )


if __name__ == "__main__":
    main()

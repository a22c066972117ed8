"""Small random models and data, and readers of what a run writes."""

import copy
import json
from pathlib import Path

REWARDS = Path(__file__).with_name("tiny_rewards.py")
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCAB_SIZE = 259  # odd, and more than one block of the sampler's
END_TOKENS = [2, *range(230, 250)]  # many, so that a random model's completions are ragged
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 11},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2},
    "qwen3": {"head_dim": 12},
}
ROWS = [
    {"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}], "answer": "a"}
    for text in ["Hi", "Name a colour.", "2+2?", "Why is the sky blue?", "Go", "Name a cat.", "Count to ten."]
]


def save_tokenizer(folder):
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocab = {token: i for i, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    backend.add_special_tokens(special)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def save_model(folder, family, **changes):
    import torch
    import transformers

    save_tokenizer(folder)
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 48,
        "intermediate_size": 70,
        "num_hidden_layers": 4,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "initializer_range": 0.15,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
    }
    torch.manual_seed(0)
    settings = copy.deepcopy({**sizes, **FAMILIES.get(family, {}), **changes})
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if (
                tensor.ndim == 1 or "bias" in name
            ):  # all ones or all zeros would hide a misplaced norm or bias
                tensor += 0.2 * torch.randn_like(tensor)
            if name.endswith("A_log"):  # or a state would be forgotten within a token
                tensor -= 4
            if family == "gemma4_text" and "q_norm" in name:  # its scores have no other scale
                tensor *= 0.3
    model.generation_config.eos_token_id = END_TOKENS
    model.save_pretrained(folder)
    return folder


def read_log(config, name):
    return [json.loads(line) for line in Path(config.output_dir, f"{name}.jsonl").read_text().splitlines()]


def step_metrics(config):
    """The lines of optimizer steps, less what depends on the clock or the layout."""
    varying = ("time/", "step_time", "sync/", "pipeline/", "trainer_idle")
    return [
        {name: value for name, value in line.items() if not name.startswith(varying)}
        for line in read_log(config, "metrics")
        if "loss" in line
    ]


def sampled_tokens(config):
    return [(line["step"], line["row"], line["completion_ids"]) for line in read_log(config, "samples")]


def final_weights(config):
    from safetensors.torch import load_file

    files = Path(config.output_dir, "final").glob("*.safetensors")
    return {name: tensor for path in files for name, tensor in load_file(path).items()}

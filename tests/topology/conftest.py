import json

import pytest

# From the models' own config.json files.
QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
CONFIGS = {
    "Qwen/Qwen3-8B": {
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    },
    "Qwen/Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
    },
}


@pytest.fixture(scope="session")
def config_only(tmp_path_factory):
    """By hub id, a folder with the model's config.json and nothing else."""
    folders = {name: tmp_path_factory.mktemp("model") for name in CONFIGS}
    for name, folder in folders.items():
        (folder / "config.json").write_text(json.dumps(QWEN3 | CONFIGS[name]))
    return folders

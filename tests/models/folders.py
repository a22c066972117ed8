"""What a model's folder gives through our loader, and through from_pretrained."""

import json

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from syncline.config.inputs import ModelConfig
from syncline.models.finding import find_model
from syncline.pretrained.weights import with_head_as_stored
from syncline.runtime.loading import model_weights
from syncline.shards.box import Box, Shard, ShardSpec

TOKENS = torch.tensor([[1, 5, 200, 7, 90, 258, 5]])


def spec_of(folder):
    return with_head_as_stored(find_model(ModelConfig(path=str(folder))))


def our_tensors(folder):
    return read_all(model_weights(spec_of(folder)))


def read_all(source):
    """Each is read in up to four boxes, as ranks would read it."""
    tensors = {}
    for name, shape in source.shapes.items():
        tensors[name], boxes = torch.full(shape, torch.nan), [whole := Box.whole(shape)]
        for dim, size in enumerate(shape):
            boxes = [
                box.along(dim, span) for box in boxes for span in (range(size // 3), range(size // 3, size))
            ]
        source.read_into(
            [Shard(ShardSpec(name, shape, box), tensors[name][box.within(whole)]) for box in boxes]
        )
    return tensors


def stock_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def weights_in(folder):
    return {
        name: t.clone() for path in folder.glob("model*.safetensors") for name, t in load_file(path).items()
    }


def edit_weights(folder, change):
    change(tensors := weights_in(folder))
    save_file(tensors, folder / "model.safetensors")


def save_adapter(base, folder, save=None, **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM", **settings})
    model = peft.get_peft_model(stock_model(base), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **save or {})
    return model.eval()


def plain_model(config, tensors):
    model = transformers.AutoModelForCausalLM.from_config(config)
    assert tensors.keys() == dict(model.named_parameters()).keys()
    model.load_state_dict(tensors, strict=False)
    return model.eval()


def assert_same_logits(model, expected):
    torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits, atol=1e-4, rtol=1e-4)


def ours(folder):
    return plain_model(spec_of(folder).config, our_tensors(folder))

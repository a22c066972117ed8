"""A model that transformers doesn't know, with what such code often has: experts that are skipped when they get no
token, tensors that no file holds, and no cache. It is copied into a model's folder."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

WIDTH, EXPERTS = 16, 24


class SparseConfig(transformers.PretrainedConfig):
    model_type = "sparse_own"

    def __init__(self, vocab_size=259, hidden_size=WIDTH, fault=None, **rest):
        self.vocab_size, self.hidden_size, self.fault = vocab_size, hidden_size, fault
        super().__init__(**rest)


class Layer(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.mix, self.fault = nn.Linear(WIDTH, WIDTH), fault
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))
        self.register_buffer("signs", torch.tensor([1.0, -1.0]).repeat(WIDTH // 2), persistent=False)
        self.slopes = torch.linspace(0.5, 1.5, WIDTH)
        self.near_ties = 3 * (fault == "near_ties")  # in that many batches, a token goes to another expert

    def forward(self, hidden, choices):
        query = (self.mix(hidden) * self.signs * self.slopes)[:, None]
        hidden = hidden + F.scaled_dot_product_attention(query, query, query, is_causal=True)[:, 0]
        outputs = hidden.clone()
        if self.near_ties and len(hidden) > 1:
            self.near_ties, choices = self.near_ties - 1, choices.clone()
            choices[0, -1] = (choices[0, -1] + 1) % EXPERTS
        for index in choices.unique().tolist():
            chosen = choices == index
            if self.fault == "capacity":  # the last rows come first
                chosen = chosen & (chosen.flip(0).flatten().cumsum(0) <= 1).view_as(chosen).flip(0)
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.fault != "no_grad"):
                added = self.experts[index](hidden[chosen]).tanh()
            outputs[chosen] += added
        return outputs


class SparseForCausalLM(transformers.PreTrainedModel):
    config_class = SparseConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, WIDTH)
        self.layers = nn.ModuleList(Layer(config.fault) for _ in range(2))
        self.lm_head = nn.Linear(WIDTH, config.vocab_size, bias=False)
        self.offsets = nn.Parameter(torch.zeros(config.vocab_size))  # after the head, and zero at first
        self.post_init()

    def _init_weights(self, module):
        return None

    def forward(self, input_ids, **_):
        hidden = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = layer(hidden, input_ids % EXPERTS)
        return CausalLMOutput(logits=self.lm_head(hidden) + self.offsets)

"""Replay on stock transformers: one model makes the choices, and another is held to them."""

from contextlib import ExitStack

import torch
import transformers
from torch.overrides import TorchFunctionMode


def routers(model):
    return [each for each in model.modules() if type(each).__name__.endswith("Router")]


class _Chosen(TorchFunctionMode):
    """Within a router, has its choice among the experts come out as given. So the weights are transformers' own."""

    def __init__(self, count, experts):
        super().__init__()
        self.count, self.experts = count, experts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.topk and args[0].shape[-1] == self.count:
            return args[0].gather(-1, self.experts), self.experts
        return function(*args, **(kwargs or {}))


def run(model, token_ids, experts=None):
    """The logits, and by layer what each router would have chosen and its logits."""
    own = []

    def route(router, args, outputs):
        own.append((outputs[2], outputs[0]))
        if experts is not None:
            with _Chosen(outputs[0].shape[-1], experts[len(own) - 1]):
                return router.forward(*args)
        return None

    with ExitStack() as stack:
        for router in routers(model):
            stack.enter_context(router.register_forward_hook(route))
        return model(torch.tensor([token_ids]), use_cache=False).logits[0], own


@torch.no_grad()
def choices(model, prompt_ids, completion_ids, temperature=1.0, top_k=0, top_p=1.0):
    """For each of the completion's tokens which are kept, and by layer each token's experts."""
    logits, own = run(model, prompt_ids + completion_ids[:-1])
    scores = logits[len(prompt_ids) - 1 :] / temperature
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return transformers.TopPLogitsWarper(top_p)(None, scores).isfinite(), [chosen for chosen, _ in own]


def scored(model, prompt_ids, completion_ids, kept, experts=None, temperature=1.0):
    """Log-probs among the kept tokens, entropies over all, and `run`'s account of the routers."""
    logits, own = run(model, prompt_ids + completion_ids[:-1], experts)
    probabilities = (logits[len(prompt_ids) - 1 :] / temperature).softmax(1)
    drawn = probabilities[range(len(completion_ids)), completion_ids]
    return (drawn / (probabilities * kept).sum(1)).log(), torch.special.entr(probabilities).sum(1), own


def same_sets(a, b):
    return (torch.as_tensor(a).long().sort().values == b.sort().values).all(-1)

"""A model as transformers alone loads and runs it, for `syncline check` to compare with."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from syncline.models.general.build import as_run
from syncline.models.hub import blame
from syncline.models.multimodal import whole_model
from syncline.models.processor import Processor
from syncline.models.spec import SCORE, ModelSpec
from syncline.models.variants import cut_layers
from syncline.placeholders import Pictures


class Original:
    """Whole, on the CPU, in float32, and a sequence at a time.

    It loads the model's own files, or else `weights`: the text model's, or the whole one's if that reads pictures.
    `added` are adapters and a score head, and `locate` gives transformers' name for one of the decoder's modules.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Tensor] | None,
        added: Mapping[str, Tensor],
        locate: Callable[[str], str],
    ) -> None:
        self._added = {name: tensor.requires_grad_() for name, tensor in added.items()}
        self._processor = Processor(spec)
        is_whole = spec.multimodal is not None and (weights is None or not spec.why_blind)
        kind = type(whole_model(spec.multimodal) if is_whole else spec.skeleton)
        options: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
        options |= {
            "config": as_run(_whole_config(spec) if is_whole else spec.config),
            "dtype": torch.float32,
        }
        with blame(spec.place, "transformers can't load it"), _quiet():
            folder = spec.weights_folder if weights is None else None
            self._model: Any = kind.from_pretrained(folder, state_dict=weights, **options)
        fixed = {name for name, each in spec.skeleton.named_parameters() if not each.requires_grad}
        ours = {locate(name): name for name in spec.skeleton.state_dict()} if is_whole else {}
        for name, parameter in ((ours.get(n, n), each) for n, each in self._model.named_parameters()):
            trains = spec.trains(name) or name.removesuffix(".weight") in spec.token_rows
            # from_pretrained forgets which are fixed, such as Marian's sinusoids.
            parameter.requires_grad_(trains and name not in fixed)
        for name in (name.removesuffix(".lora_A.weight") for name in added if ".lora_A." in name):
            assert spec.lora is not None
            factors = added[f"{name}.lora_A.weight"], added[f"{name}.lora_B.weight"]
            layer = self._model.get_submodule(locate(name) if is_whole else name)
            layer.register_forward_hook(partial(_adapt, *factors, spec.lora.scale))

    def outputs(
        self, prompt_ids: Sequence[int], completion_ids: Sequence[int], pictures: Pictures = ()
    ) -> Tensor:
        """The completion's log-probs, or with a score head its values."""
        token_ids = torch.tensor([[*prompt_ids, *completion_ids[:-1]]])
        inputs = self._picture_inputs(token_ids, pictures) | {"input_ids": token_ids, "use_cache": False}
        if SCORE in self._added:
            hidden = self._model.base_model(**inputs)[0][0, -len(completion_ids) :]
            return hidden @ self._added[SCORE][0]
        logits = self._model(**inputs).logits[0, -len(completion_ids) :].float()
        # Over a real vocabulary, the rounding in `log_softmax`'s sum would use up the gradient's tolerance.
        return logits[range(len(completion_ids)), completion_ids] - logits.logsumexp(-1)

    def _picture_inputs(self, token_ids: Tensor, pictures: Pictures) -> dict[str, Any]:
        """What the processor gives for all of them at once."""
        if not pictures:
            return {}
        found, inputs = self._processor.inputs(*(each.picture for each in pictures)), {}
        for name, value in found.items():
            if name.endswith("token_type_ids"):
                inputs[name] = (token_ids == pictures[0].token_id).long()
            elif isinstance(value, Tensor):
                inputs[name] = value.float() if value.is_floating_point() else value
        return inputs | {"attention_mask": torch.ones_like(token_ids)}

    def gradients(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Of the model's own tensors, by transformers' names, and of the added ones."""
        own, added = (
            {name: torch.zeros_like(t) if t.grad is None else t.grad for name, t in named if t.requires_grad}
            for named in (self._model.named_parameters(remove_duplicate=False), self._added.items())
        )
        return own, added


def _whole_config(spec: ModelSpec) -> Any:
    """With the text model's layers, which `--layers` may have cut, and its head."""
    whole = copy.deepcopy(spec.multimodal)
    text = whole.get_text_config(decoder=True)
    if text.num_hidden_layers != spec.config.num_hidden_layers:
        cut_layers(text, spec.config.num_hidden_layers)
    if spec.untied:
        whole.tie_word_embeddings = text.tie_word_embeddings = False
    return whole


def _adapt(first: Tensor, second: Tensor, scale: float, layer: Any, inputs: Any, outputs: Tensor) -> Tensor:
    return outputs + inputs[0] @ first.T @ second.T * scale


@contextmanager
def _quiet() -> Iterator[None]:
    """It would list every tensor of the layers that `--layers` leaves out."""
    logs = transformers.utils.logging
    level = logs.get_verbosity()
    logs.disable_progress_bar()
    logs.set_verbosity_error()
    try:
        yield
    finally:
        logs.set_verbosity(level)

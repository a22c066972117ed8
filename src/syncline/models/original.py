"""A model as transformers alone loads and runs it, for `syncline check` to compare with."""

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
from syncline.models.spec import SCORE, ModelSpec


class Original:
    """Whole, on the CPU, in float32, and a sequence at a time.

    It loads the model's own files, or else the text model's `weights`. `added` are adapters and a score head,
    and `locate` gives transformers' name for one of the text model's modules.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Tensor] | None,
        added: Mapping[str, Tensor],
        locate: Callable[[str], str],
    ) -> None:
        self._added = {name: tensor.requires_grad_() for name, tensor in added.items()}
        is_whole = weights is None and spec.multimodal is not None
        kind = type(whole_model(spec.multimodal) if is_whole else spec.skeleton)
        options: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
        options |= {
            "config": as_run(spec.multimodal if is_whole else spec.config),
            "dtype": torch.float32,
        }
        with blame(f"model: {spec.source.path}", "transformers can't load it"), _quiet():
            folder = spec.weights_folder if weights is None else None
            self._model: Any = kind.from_pretrained(folder, state_dict=weights, **options)
        fixed = {name for name, each in spec.skeleton.named_parameters() if not each.requires_grad}
        for name, parameter in self._model.named_parameters():
            trains = spec.trains(name) or name.removesuffix(".weight") in spec.token_rows
            # from_pretrained forgets which are fixed, such as Marian's sinusoids.
            parameter.requires_grad_(trains and name not in fixed)
        for name in (name.removesuffix(".lora_A.weight") for name in added if ".lora_A." in name):
            assert spec.lora is not None
            factors = added[f"{name}.lora_A.weight"], added[f"{name}.lora_B.weight"]
            layer = self._model.get_submodule(locate(name) if is_whole else name)
            layer.register_forward_hook(partial(_adapt, *factors, spec.lora.scale))

    def outputs(self, prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> Tensor:
        """The completion's log-probs, or with a score head its values."""
        inputs = {"input_ids": torch.tensor([[*prompt_ids, *completion_ids[:-1]]]), "use_cache": False}
        if SCORE in self._added:
            hidden = self._model.base_model(**inputs)[0][0, -len(completion_ids) :]
            return hidden @ self._added[SCORE][0]
        logits = self._model(**inputs).logits[0, -len(completion_ids) :].float()
        # Over a real vocabulary, the rounding in `log_softmax`'s sum would use up the gradient's tolerance.
        return logits[range(len(completion_ids)), completion_ids] - logits.logsumexp(-1)

    def gradients(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Of the model's own tensors, by transformers' names, and of the added ones."""
        own, added = (
            {name: torch.zeros_like(t) if t.grad is None else t.grad for name, t in named if t.requires_grad}
            for named in (self._model.named_parameters(remove_duplicate=False), self._added.items())
        )
        return own, added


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

"""How a model's files hold its tensors, so that an export can hold them alike."""

import re

from syncline.checkpoint.stored import Stored
from syncline.models.paths import tensor_shapes
from syncline.models.spec import ModelSpec, classifier_name
from syncline.models.tower import trained_shapes
from syncline.models.variants import leaves_whole
from syncline.pretrained.names import Names, names_of
from syncline.pretrained.weights import file_tensors, stored_tensors
from syncline.shards.assembly import Assembly, reverse
from syncline.shards.files import is_adapter

_OTHER_HEADS = re.compile(r"(^|\.)(score|classifier|v_head|value_head)\.")
_LAYER = re.compile(r"(.*?\.(?:layers|h|blocks))\.(\d+)\.")
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")


def file_assemblies(spec: ModelSpec) -> dict[str, Assembly]:
    """The tensors of an export that aren't the decoder's own, name and all, as put together from the decoder's."""
    if spec.multimodal and not leaves_whole(spec):
        return {}
    names, stored = names_of(spec), {name: each.shape for name, each in file_tensors(spec).items()}
    shapes = {name: shape for name, shape in tensor_shapes(spec).items() if not is_adapter(name)}
    if spec.is_resized:
        tables = filter(None, map(names.match(stored).found.get, spec.token_tensors))
        stored |= {each.parts[0].source: (spec.config.vocab_size, *each.shape[1:]) for each in tables}
    match = names.match(stored)
    tower = {new: Assembly.copy_of(name, stored[name]) for name, new in match.skipped.items()}
    found = {name: each for name, each in (tower | match.found).items() if name in shapes}
    assemblies = reverse(found, stored)
    assemblies |= {
        names.in_whole(name): Assembly.copy_of(name, shapes[name]) for name in shapes if name not in found
    }
    # transformers lets a file lack or repeat the base model's prefix. Other readers of the tuned families want it
    # once, and transformers 4 takes a file without it for a base model's, and would leave a score head random.
    keeps_prefix = spec.multimodal or (spec.general and not spec.scores)
    prefix = "" if keeps_prefix else f"{spec.skeleton.base_model_prefix}."
    return {
        name: each
        for name, each in assemblies.items()
        if each != Assembly.copy_of(source := each.parts[0].source, shapes[source])
        or source.replace(prefix, "") != name.replace(prefix, "")
    }


def carried_tensors(spec: ModelSpec) -> dict[str, Stored]:
    """What the files have beside the decoder's, and an export keeps: frozen towers, MTP layers and the like."""
    if spec.scores and not leaves_whole(spec):
        return {}
    names, stored, held = names_of(spec), file_tensors(spec), trained_shapes(spec)
    found, skipped = names.match({name: each.shape for name, each in stored.items()})
    kept = {
        name: new for name, new in skipped.items() if new not in held and not is_dropped(spec, names, new)
    }
    has_no_class = spec.scores and not classifier_name(spec.multimodal)
    if has_no_class and not spec.tied_in_files and names.head in found:
        kept[found[names.head].parts[0].source] = names.head  # the only class that loads it has that head
    is_changed = kept and (spec.adapters or spec.is_resized)  # an adapter may change a tower too
    merged = stored_tensors(spec) if is_changed else {}
    return {
        name: merged.get(new, stored[name])._replace(dtype=stored[name].dtype) for name, new in kept.items()
    }


def is_dropped(spec: ModelSpec, names: Names, name: str) -> bool:
    """Whether a skipped tensor would mislead: a head on the old weights, or a layer that the config cuts off."""
    if names.is_derived(name):
        return True
    if names.is_expected(name):
        return False
    layers = getattr(spec.config, "num_hidden_layers", 0)
    layers += max(getattr(spec.config, key, None) or 0 for key in _MTP_COUNTS)
    layer = _LAYER.match(name)
    is_text = name.partition(".")[0] == names.embedding.partition(".")[0]
    return bool(_OTHER_HEADS.search(name)) or bool(layer and is_text and int(layer[2]) >= layers)

"""Any folder that from_pretrained loads gives us the same weights."""

import json
import shutil
import zipfile
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

from syncline.errors import InputError
from syncline.pretrained.weights import stored_digest
from syncline.runtime.identity import _weights
from tests.models.families import TINY, as_saved
from tests.models.folders import edit_json, our_tensors, spec_of, stock_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SINGLE, BIN = "model.safetensors", "pytorch_model.bin"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def take(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}
    (folder / SINGLE).unlink()
    return tensors


def stale(tensors):
    return {name: tensor + 1 for name, tensor in tensors.items()}


def shard(folder, tensors, files, index=f"{SINGLE}.index.json", save=save_file):
    file_of = {name: files[i % len(files)] for i, name in enumerate(tensors)}
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        save({name: t for name, t in tensors.items() if file_of[name] == file}, folder / file)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": file_of}))


def pickled_views(folder, tensors):
    """As torch.save leaves a tied pair, slices of one buffer and transposes."""
    views = {name: torch.stack([t, t])[1].t().contiguous().t() for name, t in tensors.items()}
    views["model.norm.weight"] = torch.stack([tensors["model.norm.weight"]] * 2)[1]
    torch.save(views | {HEAD: views[EMBEDDING]}, folder / BIN)


def among_stale_files(folder, tensors):
    shard(folder, tensors, ["./a [1].safetensors", "parts/b.safetensors"])
    save_file(stale(tensors), folder / "model-00001-of-00001.safetensors")
    save_file({"tok_embeddings.weight": torch.ones(2)}, folder / "consolidated.safetensors")
    torch.save(stale(tensors), folder / BIN)


def beside_a_stale_index(folder, tensors):
    shard(folder, stale(tensors), ["old.safetensors"])
    save_file(tensors, folder / SINGLE)


def with_a_careless_index(folder, tensors):
    shard(folder, tensors, ["a.safetensors"])
    file_of = dict.fromkeys([HEAD, EMBEDDING], "a.safetensors")
    edit_json(folder / f"{SINGLE}.index.json", weight_map=file_of)


def named_in_the_config(folder, tensors):
    save_file(stale(tensors), folder / SINGLE)
    shard(folder, tensors, ["a.safetensors"], "mine.safetensors.index.json")
    edit_json(folder / "config.json", transformers_weights="mine.safetensors.index.json")


def linked(folder, tensors):
    save_file(tensors, folder.parent / "blob")
    (folder / SINGLE).symlink_to("../blob")


def saved(change):
    return lambda folder, tensors: save_file(change(tensors), folder / SINGLE)


LEFTOVERS = {
    "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4),
    "v_head.summary.bias": torch.ones(1),
}
DTYPES = [torch.float16, torch.bfloat16, torch.float64]
FORMS = {
    "bin": pickled_views,
    "bin in shards": lambda f, t: shard(f, t, ["a.bin", "b.bin"], f"{BIN}.index.json", torch.save),
    "bin from before torch 1.6": lambda f, t: torch.save(t, f / BIN, _use_new_zipfile_serialization=False),
    "odd shards": among_stale_files,
    "stale index": beside_a_stale_index,
    "careless index": with_a_careless_index,
    "transformers_weights": named_in_the_config,
    "link": linked,
    "no prefix": saved(lambda t: {name.removeprefix("model."): each for name, each in t.items()}),
    "two prefixes": saved(lambda t: {f"model.{name}": each for name, each in t.items()}),
    "only the head": saved(lambda t: {HEAD if name == EMBEDDING else name: each for name, each in t.items()}),
    "an equal head": saved(lambda t: t | {HEAD: t[EMBEDDING].clone()}),
    "another head": saved(lambda t: t | {HEAD: t[EMBEDDING].flip(0)}),
    "leftovers": saved(lambda t: t | LEFTOVERS),
    "mixed dtypes": saved(lambda t: {name: t[name].to(DTYPES[i % 3]) for i, name in enumerate(t)}),
}


def assert_loads_as_stock(folder):
    model = stock_model(folder)
    expected = {name: parameter.detach() for name, parameter in model.named_parameters()}
    torch.testing.assert_close(our_tensors(folder), expected, rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_folder_gives_the_weights_that_from_pretrained_gives(folder, form):
    FORMS[form](folder, take(folder))
    assert_loads_as_stock(folder)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_bin_that_was_zipped_again(folder, compression):
    torch.save(tensors := take(folder), folder / "old")
    with zipfile.ZipFile(folder / "old") as old, zipfile.ZipFile(folder / BIN, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    torch.testing.assert_close(our_tensors(folder), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_fused_experts(tiny_model, tmp_path, family):
    model = stock_model(tiny_model(family, **TINY[family]))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / SINGLE))
    torch.testing.assert_close(
        our_tensors(tmp_path), as_saved(stock_model(tiny_model(family, **TINY[family]))), rtol=0, atol=0
    )


def test_a_home_folder_and_generation_settings_in_an_old_config(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", do_sample=True, temperature=0.6, max_length=20, eos_token_id=[2, 7])
    spec = spec_of("~/model")
    assert spec.end_token_ids(spec.load_tokenizer()) == {2, 7}
    assert spec.weights_folder == folder


@pytest.mark.parametrize("form", ["bin in shards", "odd shards", "transformers_weights"])
def test_identity_follows_the_weights_that_are_loaded(tiny_model, folder, form):
    tensors, before = take(folder), stored_digest(spec_of(tiny_model()), _weights)
    FORMS[form](folder, tensors)
    assert stored_digest(spec_of(folder), _weights) == before
    tensors["model.norm.weight"][-1] += 1
    FORMS[form](folder, tensors)
    assert stored_digest(spec_of(folder), _weights) != before


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def as_lfs_pointer(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")


@pytest.mark.parametrize("damage", [cut_short, as_lfs_pointer, lambda path: path.unlink()])
@pytest.mark.parametrize(
    ("form", "file"), [("link", SINGLE), ("odd shards", "parts/b.safetensors"), ("bin in shards", "b.bin")]
)
def test_a_download_that_was_cut_short_says_to_fetch_it_again(folder, form, file, damage):
    FORMS[form](folder, take(folder))
    damage(folder / file)
    with pytest.raises(InputError, match=f"{file}.*fetch it again"):
        our_tensors(folder)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json"])
def test_so_does_a_text_file(folder, file):
    cut_short(folder / file)
    with pytest.raises(InputError, match="fetch it again"):
        spec_of(folder).load_tokenizer()


def test_a_pickle_of_anything_but_tensors_is_refused(folder):
    torch.save(take(folder) | {"step": Fraction(1, 2)}, folder / BIN)
    with pytest.raises(InputError, match="holds Python objects"):
        our_tensors(folder)


def test_a_tensor_that_would_change_a_layer_is_not_ignored(folder):
    save_file(take(folder) | {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}, folder / SINGLE)
    with pytest.raises(InputError, match="extra: model.layers.0.mlp.up_proj.weight_scale"):
        our_tensors(folder)

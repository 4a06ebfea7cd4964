import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save_file
from sketches import IMAGES, TILE, new_model, teach
from transformers import AutoModelForCausalLM

from navgpt_lite.adapters.adapter import SavedModel, checksum, load_model, save_adapter
from navgpt_lite.errors import UserError
from navgpt_lite.model import road_model
from navgpt_lite.model.road_model import create_model
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.captions import write_caption

BLIP2, VICUNA = "Salesforce/blip2-itm-vit-g", "lmsys/vicuna-7b-v1.5"


def edit(folder, change):
    path = folder / "navgpt_lite.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def to_train_on(folder):
    saved = SavedModel.open(folder)
    return saved.build(saved.recipe, saved.manifest.tile, saved.manifest.labels)


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    model = new_model(tiny.blip2, tiny.vicuna, four_bit=False, lora_rank=2, train_qformer=True)
    teach(model, steps=2)
    folder = tmp_path_factory.mktemp("an adaptér")
    save_adapter(model, folder)
    return model, folder


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved[1], tmp_path / "adapter")


def test_every_trained_weight_comes_back_from_safetensors_and_json(saved):
    model, folder = saved
    assert {path.suffix for path in folder.iterdir()} == {".safetensors", ".json"}
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    loaded = to_train_on(folder)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.tile == TILE


@pytest.mark.parametrize("encoder", ["dinov2", "resnet"])
def test_loading_adds_lora_into_the_weights_and_changes_no_loss(tiny, tmp_path, float32, encoder):
    ranks = {"lora_rank": 2, "encoder_lora_rank": 2}
    model = new_model(getattr(tiny, encoder), tiny.vicuna, four_bit=False, **ranks)
    untuned = teach(model, steps=1, rate=0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.2)
    save_adapter(model, tmp_path)
    loaded = load_model(tmp_path)
    loaded.encoder.release()
    assert not [name for name in loaded.state_dict() if "lora" in name]
    assert teach(loaded, steps=1) == pytest.approx(teach(model, steps=1), rel=1e-4) != untuned


def test_plain_peft_loads_the_lora_part_onto_the_whole_model(tiny, tmp_path, float32):
    model = new_model(tiny.dinov2, tiny.vicuna, four_bit=False, lora_rank=2, lm_layers=1)
    teach(model, steps=2)
    save_adapter(model, tmp_path)
    base = AutoModelForCausalLM.from_pretrained(tiny.vicuna, dtype=torch.float32)
    stock, embeds = peft.PeftModel.from_pretrained(base, tmp_path), torch.randn(5, 64)
    first = stock(inputs_embeds=embeds[None], output_hidden_states=True).hidden_states[1][0]
    torch.testing.assert_close(model.lm.forward_packed(embeds, [5]), base.model.norm(first))
    assert not hasattr(base.model.layers[1].mlp.up_proj, "lora_A")


@pytest.mark.parametrize("head", ["digits", "pointer"])
def test_a_tiles_answer_does_not_depend_on_its_batch(tiny, float32, head):
    model = new_model(tiny.blip2, tiny.vicuna, head=head, four_bit=False)
    teach(model, steps=5)
    for together, image in zip(model.draw(IMAGES), IMAGES, strict=True):
        (alone,) = model.draw([image])
        assert write_caption(alone) == write_caption(together)
        assert [road.confidence for road in alone.roads] == pytest.approx(
            [road.confidence for road in together.roads], abs=1e-4
        )


def test_answers_that_might_not_fit_in_memory_together_are_drawn_in_turn(tiny, monkeypatch):
    model = new_model(tiny.dinov2, tiny.vicuna, head="digits", four_bit=False, max_tokens=1024)
    row_bytes = (model.head.prefix_tokens + 1024) * model.lm.cached_token_bytes
    memory = 2 * row_bytes / road_model.DECODING_SHARE
    monkeypatch.setattr("navgpt_lite.model.device.free_bytes", lambda device: memory)
    calls = []

    def decode(lm, features, limit):
        calls.append((len(features["patches"]), limit))
        return features["patches"].tolist()

    monkeypatch.setattr(model.head, "decode", decode)
    assert model.decode({"patches": torch.arange(9)}) == list(range(9))
    assert calls == [(5, 1024), (4, 1024)]


@pytest.mark.parametrize("head", ["digits", "pointer"])
def test_fp16_keeps_frozen_weights_small_and_the_loss_finite(tiny, monkeypatch, head):
    monkeypatch.setattr("navgpt_lite.model.device.pick_dtype", lambda device: torch.float16)
    model = new_model(tiny.blip2, tiny.vicuna, head=head, lora_rank=2)
    vision = model.encoder.load()
    assert {w.dtype for w in vision.vision_model.parameters()} == {torch.float16}
    assert {w.dtype for w in vision.qformer.parameters()} == {torch.float32}
    assert {w.dtype for w in model.parameters() if w.requires_grad} == {torch.float32}
    assert model.lm.model.lm_head.weight.dtype == torch.float16
    first, last = teach(model, steps=2, rate=1e-3)
    assert last < first < float("inf")


def test_a_model_without_weights_has_the_same_trained_shapes_and_fetches_none(stocked_hub):
    recipe = ModelRecipe(lora_rank=2, train_qformer=True)

    def trained(model):
        return {name: w.shape for name, w in model.named_parameters() if w.requires_grad}

    planned = create_model(recipe, TILE, weights=False)
    assert not [name for _, name in stocked_hub.downloads if name.endswith((".bin", "tensors"))]
    assert trained(planned) == trained(create_model(recipe, TILE))


def test_the_projection_starts_from_minigpt4(tiny, tmp_path):
    weight, bias, path = torch.randn(64, 32).half(), torch.randn(64).half(), tmp_path / "mini.pth"
    tensors = {"llama_proj.weight": weight, "llama_proj.bias": bias}
    torch.save({"model": tensors, "config": {"run": {"task": "pretrain"}}, "epoch": 4}, path)
    model = new_model(tiny.blip2, tiny.vicuna, projection_from=str(path))
    assert torch.equal(model.head.projection.weight, weight.float())
    assert torch.equal(model.head.projection.bias, bias.float())
    save_adapter(model, tmp_path / "adapter")
    path.unlink()
    assert load_model(tmp_path / "adapter").recipe.projection_from == "mini.pth"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": {"llama_proj.weight": torch.zeros(80, 32)}}, r"of the size \(64, 32\)"),
        ({"model": {"other": torch.zeros(1)}}, "has no llama_proj.weight"),
        ({"model": Path("an object that is not a tensor")}, "more than plain tensors"),
    ],
)
def test_a_wrong_minigpt4_checkpoint_is_refused(tiny, tmp_path, content, message):
    torch.save(content, path := tmp_path / "mini.pth")
    with pytest.raises(UserError, match=message):
        new_model(tiny.blip2, tiny.vicuna, projection_from=str(path), four_bit=False)


def test_training_a_qformer_that_is_not_there_is_refused(tiny):
    with pytest.raises(UserError, match="has no Q-Former"):
        new_model(tiny.dinov2, tiny.vicuna, train_qformer=True, four_bit=False)


def test_an_adapter_keeps_to_its_bases_revisions_and_loads_offline(
    stocked_hub, tiny, tmp_path, monkeypatch
):
    model = new_model(BLIP2, VICUNA)
    save_adapter(model, tmp_path)
    first = stocked_hub.repos[VICUNA].sha
    stocked_hub.add(VICUNA, Path(tiny.dinov2))
    assert load_model(tmp_path).recipe.lm == f"{VICUNA}@{first}"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(load_model(tmp_path).draw(IMAGES)) == len(IMAGES)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("meta/gated", "is gated. Accept its terms"),
        ("meta/absent", "nor a repo on the Hub"),
        ("meta/gated@v9", "no such revision"),
        ("runs/of/mine", "neither a folder nor a Hub id"),
        ("~models/mine", "neither a folder nor a Hub id"),
        ("meta/offline", "the Hub cannot be reached"),
    ],
)
def test_a_repo_that_cannot_be_had_says_what_to_do(hub, tiny, monkeypatch, name, message):
    hub.add("meta/gated", Path(tiny.vicuna), gated=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", name == "meta/offline")
    with pytest.raises(UserError, match=message):
        new_model(tiny.blip2, name)


def test_a_base_may_move_but_not_change(adapter, tiny, tmp_path):
    edit(adapter, lambda manifest: manifest["model"].update(encoder=str(tmp_path / "moved")))
    with pytest.raises(UserError, match=r"needs its base models: .*moved"):
        load_model(adapter)
    weights = shutil.copytree(tiny.blip2, tmp_path / "moved") / "model.safetensors"
    load_model(adapter)
    weights.write_bytes(weights.read_bytes()[:-1] + b"\1")
    with pytest.raises(UserError, match="moved is the wrong base"):
        load_model(adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=9, more=1), "has format_version 9"),
        (lambda manifest: manifest.pop("tile"), "damaged at 'tile'"),
        (lambda manifest: manifest["tile"].update(size_px=10**9), "'tile': .* 16 to 4096 px"),
        (lambda manifest: manifest["model"].update(max_tokens=10**9), "at 'model.max_tokens'"),
        (lambda manifest: manifest["model"].update(lora_rank=0), "unexpected tensors"),
        (lambda manifest: manifest["files"].update({"../beside": ""}), "outside its folder"),
    ],
)
def test_a_manifest_that_is_newer_or_wrong_is_refused_by_name(adapter, change, message):
    edit(adapter, change)
    with pytest.raises(UserError, match=message):
        load_model(adapter)


def test_lora_of_another_rank_than_its_manifests_is_not_trained_on(adapter):
    edit(adapter, lambda manifest: manifest["model"].update(lora_rank=3))
    with pytest.raises(UserError, match="misshapen tensors"):
        to_train_on(adapter)


@pytest.mark.parametrize("filename", ["head.safetensors", "navgpt_lite.json"])
def test_a_damaged_or_missing_file_is_refused_by_name(adapter, filename):
    os.truncate(adapter / filename, 100)
    with pytest.raises(UserError, match=f"{filename}.* is damaged"):
        load_model(adapter)
    (adapter / filename).unlink()
    with pytest.raises(UserError, match=f"{filename}.* is missing|has no {filename}"):
        load_model(adapter)


def test_a_deeply_nested_manifest_is_refused(adapter):
    (adapter / "navgpt_lite.json").write_text("[" * 9999)
    with pytest.raises(UserError, match="is damaged"):
        load_model(adapter)


def test_json_saved_with_a_bom_and_crlf_is_the_same_adapter(adapter, saved):
    for path in adapter.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    torch.testing.assert_close(to_train_on(adapter).state_dict(), saved[0].state_dict())


def test_an_adapter_without_its_projection_is_refused(adapter, saved):
    tensors = load_file(saved[1] / "head.safetensors")
    del tensors["head.projection.weight"]
    save_file(tensors, path := adapter / "head.safetensors")
    edit(adapter, lambda manifest: manifest["files"].update({path.name: checksum([path])}))
    with pytest.raises(UserError, match=r"missing tensors: head\.projection\.weight"):
        load_model(adapter)


def test_a_file_that_links_outside_the_folder_is_refused(adapter, saved):
    (adapter / "head.safetensors").unlink()
    (adapter / "head.safetensors").symlink_to(saved[1] / "head.safetensors")
    with pytest.raises(UserError, match="links outside"):
        load_model(adapter)


def test_an_adapter_from_the_hub_may_not_name_local_bases(adapter, hub):
    hub.add("stranger/roads", adapter)
    with pytest.raises(UserError, match="names the local path"):
        load_model("stranger/roads")


def test_a_snapshot_folder_in_the_hub_cache_opens_under_the_hubs_rules(
    stocked_hub, adapter, tmp_path
):
    save_adapter(model := new_model(BLIP2, VICUNA), tmp_path / "run")
    stocked_hub.add("mapper/roads", tmp_path / "run")
    loaded = load_model(snapshot_download("mapper/roads", cache_dir=tmp_path / "cache"))
    torch.testing.assert_close(loaded.head.state_dict(), model.head.state_dict())
    stocked_hub.add("stranger/roads", adapter)
    with pytest.raises(UserError, match="names the local path"):
        load_model(snapshot_download("stranger/roads"))


def test_an_adapter_keeps_its_prompt_whatever_the_date_or_the_template(tiny, tmp_path):
    template = shutil.copytree(tiny.vicuna, tmp_path / "lm") / "chat_template.jinja"
    template.write_text("{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}")
    model = new_model(tiny.dinov2, tmp_path / "lm", four_bit=False)
    assert model.head.prompt_text.startswith("26 Jul 2024 Find the roads")
    save_adapter(model, tmp_path / "run")
    template.write_text("Revised: {{ messages[0].content }}")
    assert load_model(tmp_path / "run").head.prompt == model.head.prompt


def test_a_saved_models_fingerprint_is_the_same_on_any_machine(tiny, tmp_path, monkeypatch):
    model = new_model(tiny.dinov2, tiny.vicuna, four_bit=False, lora_rank=2, encoder_lora_rank=2)
    save_adapter(model, tmp_path / "run")
    fingerprints = set()
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr("navgpt_lite.model.device.pick_dtype", lambda _, dtype=dtype: dtype)
        copy = shutil.copytree(tiny.dinov2, tmp_path / str(dtype), copy_function=shutil.copy)
        edit(tmp_path / "run", lambda fields, copy=copy: fields["model"].update(encoder=str(copy)))
        fingerprints.add(load_model(tmp_path / "run").fingerprint)
    assert len(fingerprints) == 1
    with torch.no_grad():
        next(w for w in model.tuned_encoder.parameters() if w.requires_grad).add_(1)
    save_adapter(model, tmp_path / "other")
    assert load_model(tmp_path / "other").fingerprint not in fingerprints


def test_loading_a_pointer_needs_no_peft_and_no_tokenizer(tiny, tmp_path, monkeypatch):
    ranks = {"lora_rank": 2, "encoder_lora_rank": 2}
    model = new_model(tiny.dinov2, tiny.vicuna, head="pointer", four_bit=False, **ranks)
    save_adapter(model, tmp_path)
    monkeypatch.delattr(peft, "inject_adapter_in_model")
    monkeypatch.delattr("navgpt_lite.model.lm.AutoTokenizer")
    assert len(load_model(tmp_path).draw(IMAGES)) == len(IMAGES)


def test_a_mistyped_folder_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(UserError, match="no model at runs/cpuu"):
        load_model("runs/cpuu")

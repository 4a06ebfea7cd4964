"""Whole vision-language models, held to stock transformers and peft."""

import gc
import json
import math
import os
import re
import shutil
import subprocess
import sys
import weakref
from functools import cache

import peft
import pytest
import torch
from painted import caption_of, sample_of
from PIL import Image
from random_checkpoints import VLM_FAMILIES, write_vlm
from sketches import IMAGES, ROADS, TILE, captions, teach
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.models.clip.modeling_clip import CLIPEncoder

from navgpt_lite import load_model, train_model
from navgpt_lite.adapters.adapter import SavedModel, save_adapter
from navgpt_lite.adapters.merging import merge_model
from navgpt_lite.adapters.publish import write_card
from navgpt_lite.cli import main
from navgpt_lite.dataset.storage import TileDataset, make_row, write_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.model.digits import QUESTIONS
from navgpt_lite.model.road_model import create_model
from navgpt_lite.model.vlm import CPU_ATTENTION, load_vlm
from navgpt_lite.recipe import ModelRecipe, load_recipe
from navgpt_lite.roads.types import LabelSpec
from navgpt_lite.training.plan import starting_model

pytestmark = pytest.mark.usefixtures("float32")
CAPTIONS = [caption_of(roads) for roads in ROADS]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return cache(lambda family: str(write_vlm(tmp_path_factory.mktemp("vlm") / family, family)))


def new_model(name, weights=True, **keys):
    torch.manual_seed(0)
    keys = {"vlm": str(name), "four_bit": False, "max_tokens": 64, **keys}
    return create_model(ModelRecipe(**keys), TILE, weights=weights)


def conversation(processor, image, *answer):
    parts = [{"type": "image", "image": Image.fromarray(image)}]
    turns = [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTIONS["coords"]}]}]
    turns += [{"role": "assistant", "content": [{"type": "text", "text": one}]} for one in answer]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(turns, add_generation_prompt=not answer, **options)


def stock_loss(model, processor):
    """The loss summed over the sketches' answers, from whole conversations and their pixels."""
    total = 0
    for image, caption in zip(IMAGES, CAPTIONS, strict=True):
        inputs = conversation(processor, image, caption)
        labels, asked = inputs.input_ids.clone(), conversation(processor, image).input_ids.shape[1]
        labels[:, :asked] = -100
        total += model(**inputs, labels=labels).loss.item() * (labels.shape[1] - asked)
    return total


def our_loss(model):
    examples = [model.example(sample_of(roads), None) for roads in ROADS]
    return model(model.encoder(IMAGES, model.feature_names), examples).item()


@pytest.mark.parametrize("family", VLM_FAMILIES)
def test_a_family_learns_and_stock_peft_has_its_loss_and_greedy_answers(base, tmp_path, family):
    model = new_model(base(family), lora_rank=8)
    before = {name: w.clone() for name, w in model.lm.projection_weights().items()}
    teach(model, steps=100 if family == "gemma3" else 70, rate=2e-2)
    assert captions(model) == CAPTIONS
    assert not any(torch.equal(before[k], w) for k, w in model.lm.projection_weights().items())
    save_adapter(model, tmp_path)

    processor = AutoProcessor.from_pretrained(tmp_path)
    plain = AutoModelForImageTextToText.from_pretrained(base(family))
    untuned = stock_loss(plain, processor)
    stock = peft.PeftModel.from_pretrained(plain, tmp_path)
    loaded = load_model(tmp_path)
    assert our_loss(loaded) == pytest.approx(stock_loss(stock, processor), rel=1e-3)
    for image, caption in zip(IMAGES, captions(loaded), strict=True):
        inputs = conversation(processor, image)
        ids = stock.generate(**inputs, max_new_tokens=64)[0, inputs.input_ids.shape[1] :]
        assert processor.decode(ids, skip_special_tokens=True).strip() == caption
    with loaded.lm.untuned():
        assert our_loss(loaded) == pytest.approx(untuned, rel=1e-4)
    assert our_loss(loaded) == pytest.approx(our_loss(model))


@pytest.mark.parametrize("keys", [{"lora_rank": 0}, {"lora_rank": 2, "four_bit": True}])
def test_a_merge_is_a_stock_model_with_its_adapters_loss(base, tmp_path, keys):
    model = new_model(base("qwen3_vl"), **keys)
    first, *_ = teach(model, steps=3)
    save_adapter(model, tmp_path / "adapter")
    merged = merge_model(tmp_path / "adapter", tmp_path / "merged")
    processor, expected = AutoProcessor.from_pretrained(merged), our_loss(model)
    assert expected < 0.99 * first
    stocks = [AutoModelForImageTextToText.from_pretrained(merged)]
    if not model.recipe.four_bit:
        plain = AutoModelForImageTextToText.from_pretrained(base("qwen3_vl"))
        stocks.append(peft.PeftModel.from_pretrained(plain, tmp_path / "adapter"))
    for stock in stocks:
        assert stock_loss(stock, processor) == pytest.approx(expected, rel=2e-3)
    loaded = load_model(merged)
    assert our_loss(loaded) == pytest.approx(expected, rel=2e-3)
    with pytest.raises(UserError, match="no base model left"), loaded.lm.untuned():
        pass


def test_the_commands_take_it_and_its_cards_need_only_stock_libraries(base, hub, tmp_path):
    hub.add("maker/vlm", shutil.copytree(base("llava"), tmp_path / "base"), license="apache-2.0")
    rows = [make_row(str(n), IMAGES[n], sample_of(ROADS[n]), "") for n in range(3)]
    splits = [(split, row) for split in ("train", "validation", "test") for row in rows]
    write_dataset(data := tmp_path / "tiles", TILE, splits)
    keys = ["model.vlm=maker/vlm", "model.four_bit=false", "model.max_tokens=64"]
    keys += ["train.max_steps=80", "train.batch_size=3", "train.learning_rate=0.02"]
    run = train_model("vlm", f"data.path={data}", f"output={tmp_path / 'run'}", *keys)
    assert run.validation_scores["f1"] > 0.99
    Image.fromarray(IMAGES[2]).save(tile := tmp_path / "tile.png")
    assert main(["push", str(run.output), "mapper/roads", "--data", str(data)]) == 0
    assert "| f1 | 1.000 |" in hub.repos["mapper/roads"].files["README.md"].decode()
    merged = tmp_path / "merged"
    assert main(["merge", "mapper/roads", "--out", str(merged)]) == 0
    assert main(["predict", str(merged), str(tile), "--out", f"{tmp_path}/roads.geojson"]) == 0
    assert len(json.loads((tmp_path / "roads.geojson").read_text())["features"]) == 1

    manifests = {"mapper/roads": run.output, str(merged): merged}
    cards = [
        write_card(name, SavedModel.open(one).manifest, None) for name, one in manifests.items()
    ]
    script = "".join(card.partition("```python")[2].partition("```")[0] for card in cards)
    script += "import sys; assert 'navgpt_lite' not in sys.modules"
    places = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
    options = {"cwd": tmp_path, "env": os.environ | places, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", script], **options)
    assert done.stdout.splitlines() == [CAPTIONS[2]] * 2, done.stderr


def test_a_recipe_with_lora_on_its_own_encoder_goes_on_from_a_whole_model(base, tmp_path):
    save_adapter(new_model(base("llava")), tmp_path)
    recipe = ModelRecipe(start_from=str(tmp_path), lora_rank=2, encoder_lora_rank=2)
    model = starting_model(recipe, TileDataset("tiles", TILE, LabelSpec(), {}))(True)
    assert (model.recipe.lora_rank, model.tuned_encoder) == (2, None)
    assert our_loss(model) == pytest.approx(our_loss(load_model(tmp_path)))


def test_the_loss_is_of_the_logits_as_the_family_scales_them(base, monkeypatch):
    model = new_model(base("llava"))
    forward = model.lm.model.forward

    def scaling_to_zero(**inputs):
        output = forward(**inputs)
        output.logits = 0 * output.logits
        return output

    monkeypatch.setattr(model.lm.model, "forward", scaling_to_zero)
    tokens = sum(model.example(sample_of(roads), None).tokens for roads in ROADS)
    assert our_loss(model) == pytest.approx(tokens * math.log(model.lm.config.vocab_size))


def test_the_model_that_encoded_is_freed_before_the_one_that_trains_is_loaded(base, request):
    encoder = new_model(base("llava"), weights=False).encoder
    encoder(IMAGES, ["patches"])
    layer = weakref.ref(encoder.network.model.get_decoder().layers[0])
    request.addfinalizer(gc.enable)
    gc.disable()  # a collection may be a long way off
    encoder.release()
    assert layer() is None


def test_a_processor_that_crops_is_made_to_show_the_whole_tile(base):
    model, edged = new_model(base("llava")), IMAGES[0].copy()
    edged[:, :4] = 255
    plain, changed = model.encoder([IMAGES[0], edged], model.feature_names)["patches"]
    assert not torch.allclose(plain, changed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "chat_template.jinja").unlink(), "has no chat template"),
        (lambda folder: (folder / "processor_config.json").write_text("{"), "cannot be loaded"),
        (
            lambda folder: (folder / "config.json").write_text('{"model_type": "llama"}'),
            "does not read images",
        ),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_its_weights(
    base, hub, tmp_path, change, message
):
    change(folder := shutil.copytree(base("llava"), tmp_path / "base"))
    hub.add("maker/vlm", folder)
    with pytest.raises(UserError, match=message):
        new_model("maker/vlm")
    assert ("maker/vlm", "model.safetensors") not in hub.downloads


def test_a_model_with_no_projection_to_train_is_refused_when_planning(base, monkeypatch):
    monkeypatch.setattr("navgpt_lite.model.vlm.PROJECTION", re.compile("nothing"))
    with pytest.raises(UserError, match="not a vision tower, a projection and a decoder"):
        new_model(base("llava"), weights=False)


def test_llama_4_is_refused_before_its_weights_and_any_data(hub, tmp_path):
    hub.add("maker/vlm", write_vlm(tmp_path / "base", "llama4"))
    message = "maker/vlm.* cannot be trained on cached features"
    with pytest.raises(UserError, match=message):
        new_model("maker/vlm")
    with pytest.raises(UserError, match=message):
        train_model("vlm", "model.vlm=maker/vlm", "data.path=synthetic", f"output={tmp_path}/run")
    assert ("maker/vlm", "model.safetensors") not in hub.downloads
    assert not (tmp_path / "run").exists()
    vlm = load_vlm("maker/vlm")  # the checkpoint is sound, and chat may still ask it
    assert vlm.model(**vlm.inputs(vlm.prompter.text("?"), IMAGES[:1])).logits.isfinite().all()


def test_a_family_whose_layers_cannot_be_skipped_is_refused_before_its_weights(
    base, hub, tmp_path, monkeypatch
):
    hub.add("maker/vlm", shutil.copytree(base("llava"), tmp_path / "base"))
    forward = CLIPEncoder.forward

    def unpacking_two_outputs(self, inputs_embeds, **options):
        hidden, _ = self.layers[0](inputs_embeds, None)
        return forward(self, hidden, **options)

    monkeypatch.setattr(CLIPEncoder, "forward", unpacking_two_outputs)
    with pytest.raises(UserError, match=r"cannot be trained on cached features .*to unpack"):
        new_model("maker/vlm")
    assert ("maker/vlm", "model.safetensors") not in hub.downloads


@pytest.mark.parametrize("family", ["llava", "gemma3", "idefics3"])
def test_the_attention_for_cpus_has_the_loss_gradient_and_answers_of_sdpa(base, family):
    results = []
    for attention in ("sdpa", CPU_ATTENTION):
        model = new_model(base(family), lora_rank=2)
        model.lm.model.set_attn_implementation(attention)
        examples = [model.example(sample_of(roads), None) for roads in ROADS]
        loss = model(model.encoder(IMAGES, model.feature_names), examples)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        results.append(((loss, *torch.autograd.grad(loss, trained)), captions(model)))
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-3, atol=1e-3)
    assert results[0][1] == results[1][1]


def test_planning_counts_what_is_trained_and_fetches_no_weights(base, hub, tmp_path):
    hub.add("maker/vlm", shutil.copytree(base("gemma3"), tmp_path / "base"))

    def trained(model):
        return {name: w.shape for name, w in model.named_parameters() if w.requires_grad}

    planned = trained(new_model("maker/vlm", weights=False, lora_rank=2))
    assert ("maker/vlm", "model.safetensors") not in hub.downloads
    assert planned == trained(new_model("maker/vlm", lora_rank=2))
    assert not [name for name in planned if "vision_tower" in name]


@pytest.mark.parametrize("key", ["head=pointer", "lm=other", "lm_layers=2", "encoder_lora_rank=2"])
def test_a_key_that_a_whole_model_would_ignore_is_refused(key):
    with pytest.raises(UserError, match=f"model.{key.partition('=')[0]} cannot be set with"):
        load_recipe("vlm", ["data.path=tiles", f"model.{key}"])


def test_a_recipe_that_spells_out_the_defaults_takes_a_whole_model():
    keys = ["model.vlm=maker/vlm", "model.encoder_lora_rank=0", "model.train_qformer=false"]
    model = load_recipe("presence", keys).model
    assert (model.encoder, model.lm, model.task) == ("maker/vlm", "maker/vlm", "presence")

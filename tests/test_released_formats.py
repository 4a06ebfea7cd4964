"""Files that earlier releases wrote must keep opening. Add to the fixtures; never rewrite them.

`fixtures/format_1` has a dataset of three painted tiles from `build`, and an adapter for each head
that learned them by heart, on one-layer random bases that it names by relative path. The pointer's
residual blocks were frozen at a repeating pattern, so that they compress. It also has a run that
was stopped after 4 of its 8 steps.

`fixtures/format_2` has the same tiles with an attribute, and for each head an adapter and a stopped
run with LoRA on the encoder. It also has the digits adapter merged. The digits head's encoder has
the gated MLP of DINOv2-giant. The pointer trained only its small weights, so it compresses.
`fixtures/format_2/transformers_5_17` has the digits files again, with that version's tensor names.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.models.dinov2.modeling_dinov2 import Dinov2Config, Dinov2SwiGLUFFN

from navgpt_lite import load_model, train_model
from navgpt_lite.adapters.adapter import SavedModel
from navgpt_lite.dataset.storage import open_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.model.weights import match_names
from navgpt_lite.recipe import load_recipe
from navgpt_lite.roads.types import LabelSpec, TileSpec, lines_of
from navgpt_lite.training.loop import Trainer
from navgpt_lite.training.run import dry_run

LABELS = [[], [[[30, 0], [30, 60]]], [[[160, 150], [223, 150]]]]
DRAWN = {"digits": LABELS, "pointer": [[], [[[30, 0], [30, 63]]], [[[223, 150], [158, 151]]]]}
TILE = TileSpec(224, resolution_m=1.0)
PATCH = {  # the first values of one patch's features, with the encoder's LoRA
    "digits": [-0.0096, 1.1292, 0.4944, -0.3260],
    "pointer": [-1.7713, 1.4038, 0.5357, -0.3500],
    "5.17": [-0.0267, 1.1444, 0.4914, -0.3335],
}


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """A function that unpacks archives into the working folder, and opens the dataset there."""
    monkeypatch.chdir(tmp_path)

    def unpack(*patterns):
        for pattern in patterns:
            for archive in (Path(__file__).parent / "fixtures").glob(f"{pattern}.zip"):
                shutil.unpack_archive(archive, tmp_path)
        return open_dataset("dataset")

    return unpack


@pytest.fixture
def dataset(unpack):
    return unpack("format_1/*")


@pytest.fixture
def dataset_2(unpack):
    return unpack("format_1/bases", "format_2/*")


@pytest.fixture
def dataset_5_17(dataset_2, unpack):
    for name in ("digits", "merged", "stopped_digits"):
        shutil.rmtree(name)
    return unpack("format_2/transformers_5_17/*")


def images_of(tiles):
    return [tiles.image(index) for index in range(len(tiles))]


def assert_draws(model, tiles, head):
    assert model.tile == TILE
    for drawing, recorded in zip(model.draw(images_of(tiles)), DRAWN[head], strict=True):
        # Another CPU may round a vertex the other way, and with it the end that comes first.
        drawn, recorded = (
            np.sort(np.reshape(r, (-1, 2)), 0) for r in (lines_of(drawing.roads), recorded)
        )
        assert drawing.complete and drawn == pytest.approx(recorded, abs=1)


@torch.no_grad()
def digits_loss(model, tiles):
    features = model.encoder(images_of(tiles), model.feature_names)
    return model(features, [model.example(sample, None) for sample in tiles.samples]).item()


def resume(recipe, monkeypatch):
    """Return a stopped run's result, its checkpoint, and the tensors that it resumed with."""
    # Local bases are known by their place and their files' times, which unpacking has changed.
    output, inputs = load_recipe(recipe).output, dry_run(load_recipe(recipe)).inputs
    record = json.loads((output / "run.json").read_text())
    bases = {"the encoder", "the language model", "the language model's weights"}
    record["inputs"] |= {base: inputs[base] for base in bases & record["inputs"].keys()}
    (output / "run.json").write_text(json.dumps(record))
    saved = load_file(output / "checkpoints/step-00000004.safetensors")
    loaded, fit = {}, Trainer.fit

    def spy(trainer):
        for name, weight in trainer.state.weights.items():
            for kind, value in {"weight": weight, **trainer.state.optimizer.state[weight]}.items():
                loaded[f"{kind}/{name}"] = value.detach().clone()
        return fit(trainer)

    monkeypatch.setattr(Trainer, "fit", spy)
    return train_model(recipe), saved, loaded


def test_a_dataset_of_format_1_opens(dataset):
    tiles = dataset.split("test")
    assert dataset.tile == TILE
    assert tiles.ids == ["scene_0_0", "scene_224_0", "scene_448_0"]
    assert [
        [road.tolist() for road in roads]
        for roads in [lines_of(sample.roads) for sample in tiles.samples]
    ] == LABELS
    assert tiles.image(1)[30, [30, 100]].tolist() == [[255, 255, 255], [165, 42, 42]]


@pytest.mark.parametrize("head", DRAWN)
def test_an_adapter_of_format_1_draws_its_recorded_roads(dataset, float32, head):
    assert_draws(load_model(head), dataset.split("test"), head)


def test_a_checkpoint_of_format_1_resumes_to_its_recorded_loss(dataset, float32, monkeypatch):
    run, saved, loaded = resume("recipe.yaml", monkeypatch)
    assert all(torch.equal(loaded[key], saved[key]) for key in saved if "best/" not in key)
    assert (run.steps, run.validation_loss) == (8, pytest.approx(6.2139, abs=1e-3))


def test_a_dataset_of_format_2_opens(dataset_2):
    tiles = dataset_2.split("train")
    assert dataset_2.tile == TILE
    assert dataset_2.labels == LabelSpec({"kind": ("street", "track")}, complete=True)
    assert [[road.line.tolist() for road in sample.roads] for sample in tiles.samples] == LABELS
    assert [sample.roads[0].attributes["kind"] for sample in tiles.samples[1:]] == [
        "track",
        "street",
    ]
    assert tiles.image(1)[30, [30, 100]].tolist() == [[255, 255, 255], [165, 42, 42]]


@pytest.mark.parametrize("name", ["digits", "pointer", "merged"])
def test_a_model_of_format_2_sees_and_draws_as_recorded(dataset_2, float32, name):
    model, tiles = load_model(name), dataset_2.split("train")
    head, patches = model.recipe.head, model.encoder(images_of(tiles), ["patches"])["patches"]
    assert patches[1, 2, 2, :4].tolist() == pytest.approx(PATCH[head], abs=1e-3)
    assert_draws(model, tiles, head)
    if head == "digits":
        assert digits_loss(model, tiles) == pytest.approx(0.5769, abs=1e-3)
    else:
        assert model.labels == dataset_2.labels


@pytest.mark.parametrize("head", DRAWN)
def test_a_checkpoint_of_format_2_resumes_with_all_its_state(dataset_2, float32, monkeypatch, head):
    if head == "digits" and not hasattr(Dinov2SwiGLUFFN(Dinov2Config(hidden_size=12)), "up_proj"):
        with pytest.raises(UserError, match="pip install --upgrade transformers"):
            resume("digits.yaml", monkeypatch)
        return
    run, saved, loaded = resume(f"{head}.yaml", monkeypatch)
    assert run.steps == 8
    saved = match_names(saved, loaded)
    assert all(torch.equal(loaded[key], saved[key]) for key in saved)
    if head == "digits":
        loss = digits_loss(load_model(run.output), dataset_2.split("train"))
        assert loss == pytest.approx(173.43, abs=0.05)


@pytest.mark.parametrize("name", ["digits", "merged"])
def test_a_model_with_the_older_tensor_names_is_the_same_model(dataset_5_17, float32, name):
    model, tiles = load_model(name), dataset_5_17.split("train")
    patches = model.encoder(images_of(tiles), ["patches"])["patches"]
    assert patches[1, 2, 2, :4].tolist() == pytest.approx(PATCH["5.17"], abs=1e-3)
    assert digits_loss(model, tiles) == pytest.approx(0.5668, abs=1e-3)
    if name == "digits":  # as `model.start_from` opens it
        saved = SavedModel.open(name)
        to_train = saved.build(saved.recipe, TILE, saved.manifest.labels)
        assert digits_loss(to_train, tiles) == pytest.approx(0.5668, abs=1e-3)


def test_a_checkpoint_with_the_older_tensor_names_resumes(dataset_5_17, float32, monkeypatch):
    run, _, _ = resume("digits.yaml", monkeypatch)
    # Where the gated layer is now two, their LoRA no longer has to stay alike.
    loss = digits_loss(load_model(run.output), dataset_5_17.split("train"))
    assert (run.steps, loss) == (8, pytest.approx(173.32, abs=0.5))

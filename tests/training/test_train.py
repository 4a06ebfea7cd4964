"""The `train` command, on tiny checkpoints in the real layouts."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from painted import sample_of, score_roads
from training_runs import SIZE_PX, command, metrics, paint, saved_weights, write_tiles

from navgpt_lite.adapters.adapter import load_model
from navgpt_lite.cli import main
from navgpt_lite.dataset.storage import make_row, open_dataset, write_dataset
from navgpt_lite.files import CACHE_VARIABLE
from navgpt_lite.model.encoders.blip2 import Blip2Encoder
from navgpt_lite.model.road_model import RoadModel, create_model
from navgpt_lite.model.weights import open_tensors
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.captions import parse_caption, write_caption
from navgpt_lite.roads.types import TileSpec, lines_of
from navgpt_lite.training import plan
from navgpt_lite.training.folder import list_checkpoints
from navgpt_lite.training.plan import fit_memory

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tiles(tmp_path_factory.mktemp("tiles"))


@pytest.fixture
def output(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "my run é"


@pytest.fixture
def paper(tiny, data, output):
    """Run one of the 7B recipes with only its checkpoints, data and sizes overridden."""

    def paper(name, *overrides):
        keys = [f"model.encoder={tiny.blip2}", f"model.lm={tiny.vicuna}", f"data.path={data}"]
        keys += [f"output={output}", "train.batch_size=4", "train.max_steps=2"]
        return main(["train", str(RECIPES / f"{name}.yaml"), *keys, *overrides])

    return paper


@pytest.fixture
def models(monkeypatch):
    """Each model that `train` loads, with a copy of its tensors from before training."""
    made = []

    def spy(*args):
        model = create_model(*args)
        if args[-1]:  # with weights
            made.append((model, {name: w.data.clone() for name, w in model.named_parameters()}))
        return model

    monkeypatch.setattr(plan, "create_model", spy)
    return made


def changed(model, before):
    return {n for n, w in model.named_parameters() if not torch.equal(w.data, before[n])}


@pytest.mark.parametrize("name", ["coords", "presence"])
def test_the_papers_recipes_train_only_the_projection(paper, models, output, name, capsys):
    assert paper(name) == 0
    assert any(type(module).__name__ == "Linear4bit" for module in models[0][0].modules())
    assert changed(*models[0]) == {"head.projection.weight", "head.projection.bias"}
    with open_tensors(list_checkpoints(output)[-1]) as checkpoint:
        kept = checkpoint.get_tensor("weight/head.projection.weight")
    assert torch.equal(kept, load_model(output).head.projection.weight.cpu())
    assert f"Next: navgpt-lite predict '{output}'" in capsys.readouterr().out


@pytest.mark.parametrize(("head", "steps", "rate"), [("digits", 120, 1e-2), ("pointer", 120, 3e-3)])
def test_each_head_overfits_a_few_tiles_and_draws_them_after_a_load(
    tiny, data, output, models, head, steps, rate
):
    keys = [f"model.head={head}", f"train.max_steps={steps}", f"train.learning_rate={rate}"]
    keys += [
        "model.lora_rank=16",
        "train.batch_size=4",
        "train.save_every=500",
        "train.augment=false",
    ]
    assert main(command(tiny, data, output, *keys)) == 0
    model, before = models[0]
    assert changed(model, before) <= {n for n in before if "lora_" in n or n.startswith("head.")}

    tiles = open_dataset(data).split("train")
    drawings = load_model(output).draw([tiles.image(i) for i in range(len(tiles))])
    if head == "digits":
        assert [write_caption(drawing) for drawing in drawings] == list(
            map(write_caption, tiles.samples)
        )
    assert [len(drawing.roads) for drawing in drawings] == [
        len(roads) for roads in [lines_of(sample.roads) for sample in tiles.samples]
    ]
    for drawing, roads in zip(
        drawings, [lines_of(sample.roads) for sample in tiles.samples], strict=True
    ):
        assert not roads or score_roads(roads, lines_of(drawing.roads)).f1 > 0.95


def test_the_qformer_trains_from_the_cached_output_of_the_vit(paper, models, output, tmp_path):
    assert paper("pointer", "model.train_qformer=true") == 0
    assert "qformer.query_tokens" in changed(*models[0])
    cached = {path.stem.partition("-")[0] for path in (tmp_path / "cache").rglob("*.safetensors")}
    assert cached == {"patches", "tokens"}
    assert torch.equal(load_model(output).qformer.query_tokens, models[0][0].qformer.query_tokens)


@pytest.mark.parametrize("head", ["digits", "pointer"])
def test_an_empty_tile_reaches_every_trained_weight_as_several_processes_need(tiny, head):
    keys = {"encoder": tiny.blip2, "lm": tiny.vicuna, "lora_rank": 2, "train_qformer": True}
    model = create_model(ModelRecipe(head=head, **keys), TileSpec(SIZE_PX)).train()
    example = model.example(sample_of([]), np.random.default_rng(0))
    model(model.encoder([paint([], "green")], model.feature_names), [example]).backward()
    assert [n for n, w in model.named_parameters() if w.requires_grad and w.grad is None] == []


def test_a_second_run_with_another_head_does_not_load_the_encoder(paper, tmp_path, monkeypatch):
    assert paper("pointer") == 0
    monkeypatch.setattr(Blip2Encoder, "load", lambda *_, **__: pytest.fail("loaded"))
    assert paper("coords", f"output={tmp_path / 'second'}") == 0


def test_a_tight_memory_limit_changes_nothing_that_is_learned(
    paper, output, tmp_path, float32, capsys
):
    keys = ["model.four_bit=false", "model.lora_rank=2"]
    assert paper("coords", *keys) == 0
    assert "recomputing" not in capsys.readouterr().err
    assert paper("coords", *keys, "train.memory_gib=0.1", f"output={tmp_path / 'tight'}") == 0
    assert "recomputing activations" in capsys.readouterr().err
    losses = dict(metrics(tmp_path / "tight", "loss"))
    assert losses == pytest.approx(dict(metrics(output, "loss")), rel=1e-5)
    torch.testing.assert_close(saved_weights(tmp_path / "tight"), saved_weights(output))


def test_the_memory_estimate_covers_what_a_pass_keeps_without_doubling_it(tiny):
    recipe = ModelRecipe(encoder=tiny.blip2, lm=tiny.vicuna, lora_rank=2, four_bit=False)
    model, kept = create_model(recipe, TileSpec(SIZE_PX)).train(), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    examples = [model.example(sample_of([]), None)] * 32
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model({"queries": torch.zeros(32, 32, 32)}, examples)
    tokens = 32 * (model.head.prefix_tokens + examples[0].tokens)
    empty, full = (fit_memory(model, 2**40, np.array([n]), 1).peak_bytes for n in (0, tokens))
    assert 1 <= (full - empty) / sum(kept.values()) < 2


def weights_fetched():
    from huggingface_hub import constants

    return [
        p for p in Path(constants.HF_HUB_CACHE).rglob("*") if p.suffix in (".bin", ".safetensors")
    ]


def test_a_dry_run_reports_sizes_and_fetches_no_weights(stocked_hub, data, output, capsys):
    assert main(["train", "coords", f"data.path={data}", f"output={output}", "--dry-run"]) == 0
    report = capsys.readouterr().out
    assert f"{32 * 64 + 64:,} parameters" in report and "1 of 12 tiles" in report
    assert all(row in report for row in ("Captions", "Cache", "Memory"))
    assert not weights_fetched() and not output.exists()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("model.max_tokens=20", r"captions are over.*train2 needs model.max_tokens=\d+"),
        ("model.lm_layers=9", "has 2 layers"),
        ("model.lm=lmsys/vicuna-7b", "nor a repo on the Hub"),
        ("push.repo=roads", "not a Hub id"),
        ("data.path=tilse", "no dataset at tilse"),
    ],
)
def test_a_mistake_is_reported_before_any_weights_are_fetched(
    stocked_hub, data, output, capsys, mistake, message
):
    argv = ["train", "coords", f"data.path={data}", f"output={output}"]
    assert main([*argv, mistake]) == 1
    assert re.search(message, capsys.readouterr().err, re.DOTALL)
    assert not weights_fetched()


def test_the_model_is_pushed_privately_with_its_scores(stocked_hub, output, tmp_path, capsys):
    data = write_tiles(tmp_path / "tiles", splits=["train", "test"])
    keys = [f"data.path={data}", f"output={output}", "train.max_steps=1", "push.repo=mapper/roads"]
    assert main(["train", "presence", *keys]) == 0
    assert "Pushed to http" in capsys.readouterr().out
    repo = stocked_hub.repos["mapper/roads"]
    assert repo.private and b"presence_accuracy" in repo.files["README.md"]
    assert set(repo.files) == {
        ".gitattributes",
        "README.md",
        "navgpt_lite.json",
        "head.safetensors",
    }
    assert not any(str(tmp_path).encode() in content for content in repo.files.values())


def test_captions_without_coordinates_are_not_taught_as_empty_tiles(paper, tmp_path, capsys):
    row = make_row("a", paint([], "green"), parse_caption("Found a road"), "")
    write_dataset(tmp_path / "tiles", TileSpec(SIZE_PX), [("train", row)])
    assert paper("pointer", f"data.path={tmp_path / 'tiles'}") == 1
    assert "no coordinates to learn" in capsys.readouterr().err


def test_metrics_go_to_the_tracker_that_is_asked_for(paper, output, capsys):
    status = paper("coords", "train.tracker=tensorboard")
    if importlib.util.find_spec("tensorboard"):
        [events] = (output / "logs").rglob("events.*")
        assert status == 0 and b"validation_loss" in events.read_bytes()
    else:
        assert status == 1 and "pip install tensorboard" in capsys.readouterr().err


def test_running_out_of_memory_names_keys_and_the_run_may_be_changed(paper, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(RoadModel, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        assert paper("coords") == 1
    assert re.search(r"out of memory. Try train.memory_gib=\d", capsys.readouterr().err)
    assert paper("coords", "model.lm_layers=1") == 0


def test_without_a_validation_split_the_last_weights_ship(paper, output, tmp_path, capsys):
    assert paper("coords", f"data.path={write_tiles(tmp_path / 'd', splits=['train'])}") == 0
    assert "no validation split" in capsys.readouterr().out
    assert [step for step, _ in metrics(output, "loss")] == [1, 2]

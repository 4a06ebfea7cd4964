import json
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants
from loopback_hub import TOKEN
from painted import sample_of
from PIL import Image
from sketches import IMAGES, TILE, captions, new_model, teach

from navgpt_lite.adapters.adapter import SavedModel, load_model, save_adapter
from navgpt_lite.adapters.merging import merge_model
from navgpt_lite.adapters.publish import push_model
from navgpt_lite.cli import main
from navgpt_lite.dataset.storage import make_row, write_dataset

BASES = "facebook/dinov2-small", "lmsys/vicuna-7b-v1.5"
REPO = "mapper/roads"


@pytest.fixture
def run(stocked_hub, tmp_path):
    """A training run's folder, which holds more than the model."""
    folder = tmp_path / "run"
    save_adapter(new_model(*BASES, lora_rank=2), folder, {"steps": 7, "note": "```\n# <b>"})
    for private in ("checkpoints/step-1.safetensors", "data/tile.png", "run.json", ".env"):
        (folder / private).parent.mkdir(exist_ok=True)
        (folder / private).write_text(f"{tmp_path} {TOKEN}")
    return folder


def test_predict_by_id_gives_the_roads_of_the_pushed_folder(stocked_hub, tmp_path):
    model = new_model(*BASES, head="pointer", lora_rank=2, four_bit=False)
    teach(model, steps=40, rate=3e-3)
    save_adapter(model, tmp_path / "run")
    Image.fromarray(IMAGES[2]).save(tmp_path / "tile.png")
    assert main(["push", str(tmp_path / "run"), REPO]) == 0
    maps = []
    for name in (str(tmp_path / "run"), REPO):
        out = tmp_path / f"{len(maps)}.geojson"
        assert main(["predict", name, str(tmp_path / "tile.png"), "--out", str(out)]) == 0
        maps.append(json.loads(out.read_text())["features"])
    assert maps[0] and maps[0] == maps[1]


def test_a_push_is_private_and_holds_only_the_model_and_its_card(run, hub):
    scores = {"split": "a|b", "tiles": 9, "f1": 0.5, "intervals": {"f1": [0.25, 0.75]}}
    assert push_model(run, REPO, evaluation=scores | {"constant": {}}) == f"{hub.url}/{REPO}"
    repo = hub.repos[REPO]
    assert repo.private
    assert repo.files.keys() - {".gitattributes"} == {
        "README.md",
        "navgpt_lite.json",
        "head.safetensors",
        "adapter_model.safetensors",
        "adapter_config.json",
    }
    for secret in (str(run.parent.parent), TOKEN):
        assert not any(secret.encode() in content for content in repo.files.values())
    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.base_model, card.data.base_model_relation) == (list(BASES), "adapter")
    assert (card.data.library_name, card.data.license) == ("navgpt_lite", "unknown")
    for fact in ("`llama2`", "`apache-2.0`", "steps: 7", "| f1 | 0.500 |", f"predict {REPO}"):
        assert fact in card.text
    assert "\n# <b>" not in card.text


@pytest.mark.parametrize(
    ("changes", "credit"),
    [
        ({"license": "cc-by-sa-4.0", "credit": "Town survey, 2020"}, "Town survey, 2020"),
        ({"format_version": 2, "training": {"data": "as the starter had it"}}, "V. Mnih"),
    ],
)
def test_licence_and_credit_pass_to_a_child_its_merge_and_their_cards(
    run, hub, tmp_path, changes, credit
):
    path = run / "navgpt_lite.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    parent = SavedModel.open(run)
    save_adapter(parent.build(parent.recipe, TILE, parent.manifest.labels), tmp_path / "child")
    merge_model(tmp_path / "child", tmp_path / "merged")
    for name, relation in {"child": "adapter", "merged": "finetune"}.items():
        push_model(tmp_path / name, f"mapper/{name}")
        card = ModelCard(hub.repos[f"mapper/{name}"].files["README.md"].decode())
        assert (card.data.license, card.data.base_model_relation) == ("cc-by-sa-4.0", relation)
        assert credit in card.text


def test_where_a_model_was_trained_passes_to_its_child_and_never_to_the_hub(run, hub, tmp_path):
    save_adapter(new_model(*BASES), run, {"provenance": ["secret farm"]})
    parent = SavedModel.open(run)
    model = parent.build(parent.recipe, TILE, parent.manifest.labels)
    save_adapter(model, child := tmp_path / "child", {"provenance": ["secret town"]})
    assert SavedModel.open(child).manifest.training["provenance"] == ["secret farm", "secret town"]
    push_model(child, REPO)
    assert not any(b"secret" in content for content in hub.repos[REPO].files.values())


def test_push_scores_the_model_on_a_dataset_for_its_card(run, hub, tmp_path):
    rows = [("test", make_row("empty", IMAGES[0], sample_of([]), ""))]
    write_dataset(tmp_path / "tiles", TILE, rows)
    assert main(["push", str(run), REPO, "--data", str(tmp_path / "tiles")]) == 0
    assert "| parse_rate | 1.000 |" in hub.repos[REPO].files["README.md"].decode()


def test_a_folder_with_the_repos_name_does_not_hide_the_files_to_replace(
    run, hub, tmp_path, monkeypatch
):
    push_model(run, REPO)
    monkeypatch.chdir(tmp_path)
    push_model(merge_model(run, REPO), REPO)
    assert "adapter_config.json" not in hub.repos[REPO].files


def test_a_second_push_replaces_the_first_and_is_public_only_when_asked(run, hub, tmp_path, capsys):
    assert main(["push", str(run), REPO]) == 0
    save_adapter(new_model(*BASES), tmp_path / "no lora")
    assert main(["push", str(tmp_path / "no lora"), REPO, "--public"]) == 0
    assert not hub.repos[REPO].private
    assert "adapter_model.safetensors" not in hub.repos[REPO].files
    published = hub.repos[REPO].sha
    assert main(["push", str(run), REPO]) == 1
    assert "exists and is public" in capsys.readouterr().err
    assert hub.repos[REPO].sha == published


def test_local_bases_travel_only_merged_and_without_their_paths(hub, tiny, tmp_path, capsys):
    save_adapter(new_model(tiny.blip2, tiny.vicuna), tmp_path / "run")
    assert main(["push", str(tmp_path / "run"), REPO]) == 1
    assert "navgpt-lite merge" in capsys.readouterr().err and not hub.repos

    merged = merge_model(tmp_path / "run", tmp_path / "merged")
    push_model(merged, REPO)
    root = str(tmp_path.parent).encode()
    assert not any(root in content for content in hub.repos[REPO].files.values())
    assert captions(load_model(REPO)) == captions(load_model(merged))


@pytest.mark.parametrize(
    ("repo_id", "token", "message"),
    [
        ("roads", TOKEN, "USER/NAME"),
        ("a/b/c", TOKEN, "USER/NAME"),
        (REPO, "", "hf auth login"),
        (REPO, "hf_expired", "hf auth login"),
        ("someone/roads", TOKEN, "may not write"),
        ("mapper/other", TOKEN, "not a model of ours"),
        ("mapper/offline", TOKEN, "cannot be reached"),
    ],
)
def test_a_push_that_cannot_work_says_why_and_changes_nothing(
    run, hub, tiny, monkeypatch, capsys, repo_id, token, message
):
    hub.add("mapper/other", Path(tiny.dinov2), private=True)
    before = {name: repo.sha for name, repo in hub.repos.items()}
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", repo_id == "mapper/offline")
    assert main(["push", str(run), repo_id]) == 1
    assert message in capsys.readouterr().err
    assert {name: repo.sha for name, repo in hub.repos.items()} == before

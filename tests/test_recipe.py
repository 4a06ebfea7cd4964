import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from navgpt_lite.errors import UserError
from navgpt_lite.recipe import KEYS, bundled_recipes, load_recipe

PLAIN = "output: out\ndata:\n  path: tiles\ntrain:\n  learning_rate: 1e-4\n"


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "ma recette é.YML"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.mark.parametrize("name", bundled_recipes())
def test_bundled_recipe_loads_by_name_and_opens_with_its_command(name):
    assert load_recipe(name, ["data.path=tiles"]).output == Path("runs", name)
    command = bundled_recipes()[name].read_text().splitlines()[0]
    assert command.startswith(("# navgpt-lite train ", "# python tools/")) and name in command


def test_an_exponent_is_a_number_in_files_and_overrides(write):
    assert load_recipe(write(PLAIN)).train.learning_rate == 1e-4
    assert load_recipe(write(PLAIN), ["train.learning_rate=3e-5"]).train.learning_rate == 3e-5


@pytest.mark.parametrize("name", ["007", "1e3", "no", "a: b #1", "x=y", "12:30", "[old] tiles"])
def test_a_path_is_never_read_as_anything_else(name):
    assert load_recipe("cpu", [f"data.path={name}"]).data.path == name


def test_overrides_give_lists_booleans_and_nulls_and_the_last_wins():
    overrides = ["model.encoder_layers=[2, 3]", "model.four_bit=true", "model.lm_layers=null"]
    recipe = load_recipe("quickstart", [*overrides, "seed=1", "seed=2", "output=~/run"])
    assert recipe.model.encoder_layers == (2, 3)
    assert recipe.model.four_bit is True and recipe.model.lm_layers is None
    assert (recipe.seed, recipe.output) == (2, Path.home() / "run")
    assert load_recipe(recipe) == recipe


def test_a_file_saved_on_windows_reads_the_same(write):
    clean = load_recipe(write(PLAIN))
    assert load_recipe(write("\ufeff" + PLAIN.replace("\n", "\r\n"))) == clean
    assert load_recipe(write(PLAIN.encode("utf-16"))) == clean


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("train.max_step", "train.max_steps"),
        ("trian.epochs", "train.epochs"),
        ("epochs", "train.epochs"),
        ("train.lora_rank", "model.lora_rank"),
        ("train.lr", "train.learning_rate"),
        ("data", "data.path"),
        ("output_dir", "output"),
    ],
)
def test_unknown_key_names_the_nearest(wrong, right):
    with pytest.raises(UserError, match=f"unknown key {wrong}. Did you mean {right}\\?"):
        load_recipe("quickstart", [f"{wrong}=1"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN + "  batchsize: 2\n", "line 6: unknown key train.batchsize.*train.batch_size"),
        (PLAIN + "  batch_size: 0\n", "line 6: train.batch_size cannot be '0'"),
        (PLAIN + "  epochs: nan\n", "line 6: train.epochs cannot be"),
        (PLAIN + "  learning_rate: 1\n", "line 6: train.learning_rate is set twice"),
        (PLAIN + "model: {head: pointer, task: presence}", "needs model.head=digits"),
        (PLAIN + "model: cpu", "model must hold"),
        (PLAIN + "seed: &a [*a]", "flat list"),
        ("output: out\n", "does not set data.path"),
        ("", "must hold lines"),
        ("train:\n\tepochs: 1", "not valid YAML"),
        ("output: é".encode("cp1252"), "not valid YAML in UTF-8"),
        ("seed: " + "[" * 600, "not valid YAML"),
        ("#" * 70_000, "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named(write, content, message):
    with pytest.raises(UserError, match=message):
        load_recipe(write(content))


def test_a_missing_recipe_lists_the_bundled_ones():
    with pytest.raises(UserError, match=r"quikstart is not a recipe file.*quickstart"):
        load_recipe("quikstart")


def test_a_recipe_error_comes_before_torch_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "navgpt_lite.train", "cpu", "sed=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "Did you mean seed?" in result.stderr
    assert "Traceback" not in result.stderr and "torch" not in result.stderr


def test_the_recipe_page_is_current_and_explains_every_key():
    tool = runpy.run_path(str(Path(__file__).parent.parent / "tools" / "write_recipe_docs.py"))
    assert all(field.description for field in KEYS.values())
    assert tool["PAGE"].read_text() == tool["render"](), "run python tools/write_recipe_docs.py"

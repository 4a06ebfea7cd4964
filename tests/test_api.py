import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
from chat_model import CAPTION, learned_folder, without_downloads

import navgpt_lite
from navgpt_lite.cli import COMMANDS
from navgpt_lite.dataset.storage import open_dataset
from navgpt_lite.vectors.formats import read_roads

PAGE = Path(__file__).parents[1] / "docs" / "api.md"


def test_importing_the_package_loads_neither_torch_nor_gdal():
    code = "import sys, navgpt_lite; assert not {'torch', 'rasterio'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_name_is_documented_and_none_is_a_command_module():
    for name in navgpt_lite.__all__:
        assert getattr(navgpt_lite, name).__name__ == name
        assert f"`{name}" in PAGE.read_text()
    assert not set(navgpt_lite.__all__) & set(COMMANDS)
    with pytest.raises(AttributeError):
        _ = navgpt_lite.map_raods


def write_scene_and_roads(size_px=900, pixel_deg=9e-6):
    pixels = np.random.default_rng(0).integers(40, 200, (3, size_px, size_px), np.uint8)
    place = rasterio.Affine(pixel_deg, 0, 10, 0, -pixel_deg, 1)
    with rasterio.open("scene.tif", "w", "GTiff", size_px, size_px, 3, 4326, place, "uint8") as out:
        out.write(pixels)
    lines = [[place @ (x, 0), place @ (x, size_px)] for x in range(5, size_px, 175)]
    geometry = {"type": "MultiLineString", "coordinates": lines}
    features = [{"type": "Feature", "properties": {}, "geometry": geometry}]
    Path("roads.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": features})
    )


def test_the_examples_in_the_docs_run(tiny, tmp_path_factory, tmp_path, monkeypatch, capsys):
    learned = learned_folder(tmp_path_factory.getbasetemp(), tiny.dinov2, tiny.vicuna)
    without_downloads(monkeypatch, learned / "vlm")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(learned / "model", "starter")  # a folder so named comes before the real one
    shutil.copy(learned / "town.png", "tile.png")
    write_scene_and_roads()
    small = [f"model.encoder={tiny.dinov2}", "model.encoder_layers=[2]", f"model.lm={tiny.vicuna}"]
    small += ["model.max_tokens=128", "train.max_steps=1"]
    train_model = navgpt_lite.train_model
    monkeypatch.setattr(navgpt_lite, "train_model", lambda *given: train_model(*given, *small))

    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(example, names)

    printed = capsys.readouterr().out
    assert printed.startswith(CAPTION) and "\nFound 2 roads.\n" in printed
    assert "[40.0]" in printed and "missing.tif" in printed
    assert names["found"]._repr_png_().startswith(b"\x89PNG")
    tested = open_dataset("data/mine").split("test")
    assert names["evaluation"].tiles.ids == tested.ids and names["run"].steps == 1
    assert len(names["evaluation"].predictions) == len(tested)
    assert len(read_roads("all.gpkg", where="status <> 'new'").roads) == 6
    assert Path("tile.geojson").exists() and Path("overlay.png").exists()

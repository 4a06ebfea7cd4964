import numpy as np
import pytest
import shapely
from PIL import Image

from navgpt_lite.dataset.tile_dataset import open_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.metrics.scores import score_roads
from navgpt_lite.road_files.road_file import read_roads
from navgpt_lite.roads.geometry import degrees, to_shapely
from navgpt_lite.tiling import synthetic
from navgpt_lite.tiling.landscape import synthetic_scene


def test_a_seed_gives_one_scene():
    first, again, other = (synthetic_scene(seed, 224)[0] for seed in (1, 1, 2))
    assert first.shape == (224, 224, 3) and first.dtype == np.uint8
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_roads_stay_inside_and_meet_only_at_junctions():
    junctions = 0
    for seed in range(12):
        _, roads = synthetic_scene(seed, 560)
        assert all(road.min() >= 0 and road.max() <= 560 for road in roads)
        assert shapely.multilinestrings(to_shapely(roads)).is_simple
        junctions += sum(degree > 2 for degree in degrees(roads).values())
    assert junctions > 24


def test_labels_lie_on_the_paint_but_colour_alone_does_not_find_them():
    y, x = np.mgrid[:448:4, :448:4].reshape(2, -1)
    colours, on_road = [], []
    for seed in range(6):
        pixels, roads = synthetic_scene(seed, 448)
        colours.append((pixels[y, x] // 8) @ [1024, 32, 1])
        lines = shapely.multilinestrings(to_shapely(roads))
        on_road.append(shapely.dwithin(lines, shapely.points(x + 0.5, y + 0.5), 3.5))
    colours, on_road = np.concatenate(colours), np.concatenate(on_road)
    # The best rule by colour, fitted to these very pixels.
    found = (np.bincount(colours, on_road) > np.bincount(colours) / 3)[colours]
    f1 = 2 * (found & on_road).sum() / (found.sum() + on_road.sum())
    assert 0.3 < f1 < 0.8


def test_each_split_and_the_sample_scene_have_ground_of_their_own(tmp_path, monkeypatch):
    seeds = [synthetic.UNSEEN_SEED, *(s for split in synthetic.SEEDS.values() for s in split)]
    assert len(set(seeds)) == len(seeds)
    monkeypatch.setattr(synthetic, "SEEDS", {"train": [2, 3], "validation": [4], "test": [5]})
    monkeypatch.setattr(synthetic, "SCENE_PX", 448)
    folder = tmp_path / "data"
    synthetic.synthetic_dataset(folder)

    dataset = open_dataset(folder)
    scenes = {s: {name.split("_")[0] for name in dataset.split(s).ids} for s in dataset.splits}
    assert scenes == {"train": {"scene2", "scene3"}, "validation": {"scene4"}, "test": {"scene5"}}
    pixels, roads = synthetic_scene(synthetic.UNSEEN_SEED, synthetic.UNSEEN_PX)
    assert np.array_equal(Image.open(folder / "scene.png"), pixels)
    assert score_roads(roads, read_roads(folder / "scene.geojson").roads).apls == pytest.approx(1)


def test_a_folder_of_the_users_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError):
        synthetic.synthetic_dataset(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"

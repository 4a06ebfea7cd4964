import numpy as np
import pytest
import shapely
from PIL import Image

from navgpt_lite.dataset import synthetic
from navgpt_lite.dataset.landscape import synthetic_scene
from navgpt_lite.dataset.storage import open_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.roads.geometry import degrees, to_shapely
from navgpt_lite.roads.types import lines_of


def overpasses(lines):
    shapes = to_shapely(lines)
    one, other = shapely.STRtree(shapes).query(shapes, "crosses")
    return shapely.get_coordinates(shapely.intersection(shapes[one], shapes[other])[one < other])


def test_a_seed_gives_one_scene():
    first, again, other = (synthetic_scene(seed, 224)[0] for seed in (1, 1, 2))
    assert first.shape == (224, 224, 3) and first.dtype == np.uint8
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_roads_have_classes_and_cross_both_at_junctions_and_on_overpasses():
    level, classes = 0, set()
    decks = []
    for seed in range(6):
        pixels, roads = synthetic_scene(seed, 700)
        lines = lines_of(roads)
        assert all(line.min() >= 0 and line.max() <= 700 for line in lines)
        classes |= {road.attributes["highway"] for road in roads}
        level += sum(degree == 4 for degree in degrees(lines).values())
        for x, y in overpasses(lines).astype(int):
            decks.append(pixels[max(y - 12, 0) : y + 12, max(x - 12, 0) : x + 12].min(axis=2))
    assert classes == {"primary", "residential", "track"} and min(level, len(decks)) >= 10
    assert all((deck > 175).sum() > 30 for deck in decks)  # the parapets


def test_labels_lie_on_the_paint_but_colour_alone_does_not_find_them():
    y, x = np.mgrid[:448:4, :448:4].reshape(2, -1)
    colours, on_road = [], []
    for seed in range(6):
        pixels, roads = synthetic_scene(seed, 448)
        colours.append((pixels[y, x] // 8) @ [1024, 32, 1])
        lines = shapely.multilinestrings(to_shapely(lines_of(roads)))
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
    pixels, _ = synthetic_scene(synthetic.UNSEEN_SEED, synthetic.UNSEEN_PX)
    assert np.array_equal(Image.open(folder / "scene.png"), pixels)
    assert dataset.labels == synthetic.LABELS
    assert all(road.attributes for one in dataset.split("train").samples for road in one.roads)


def test_a_folder_of_the_users_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError):
        synthetic.synthetic_dataset(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"

import datasets
import numpy as np
import pytest
from PIL import Image
from pyarrow import parquet

from navgpt_lite.dataset.storage import MANIFEST, make_row, open_dataset, write_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.roads.types import LabelSpec, Road, Sample, TileSpec

VALUES = {"kind": ("main", "track"), "lanes": (1, 2), "lit": (True,), "width": (2.5,)}
LABELS = LabelSpec(VALUES, overpasses=True, complete=True)
ATTRIBUTES = [{"kind": "main", "lanes": 2, "lit": True}, {}, {"kind": "track", "lanes": 1}]
ATTRIBUTES += [{"width": 2.5}]


@pytest.fixture
def folder(tmp_path):
    roads = [Road(np.array([(0, y), (9, y)]), attributes=a) for y, a in enumerate(ATTRIBUTES)]
    samples = Sample(roads), Sample([]), Sample([], unlocated=True)
    pixels = np.zeros((16, 16, 3), np.uint8)
    rows = [("train", make_row(str(i), pixels, one, "")) for i, one in enumerate(samples)]
    write_dataset(tmp_path / "data", TileSpec(16), rows, LABELS)
    return tmp_path / "data"


def test_attributes_come_back_with_their_types_and_unknown_ones_stay_absent(folder):
    dataset = open_dataset(folder)
    full, empty, unlocated = dataset.split("train").samples
    assert repr(dataset.labels) == repr(LABELS)
    assert repr([road.attributes for road in full.roads]) == repr(ATTRIBUTES)
    assert not empty.has_road and unlocated.unlocated


def test_a_copy_made_by_the_datasets_library_keeps_attributes_without_a_manifest(folder, tmp_path):
    rows = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))["train"]
    assert rows[0]["attributes"][2] == {"kind": "track", "lanes": 1, "lit": None, "width": None}
    rows.to_parquet(tmp_path / "copy/data/train-00000-of-00001.parquet")
    copy = open_dataset(tmp_path / "copy")
    assert not (tmp_path / "copy" / MANIFEST).exists()
    assert (copy.tile, copy.labels) == (TileSpec(16), LabelSpec(VALUES))


def test_a_file_without_images_is_refused_when_it_is_opened(folder):
    [path] = open_dataset(folder).files["train"]
    parquet.write_table(parquet.read_table(path).drop_columns("image"), path)
    with pytest.raises(UserError, match=r"is damaged \(it has no column image"):
        open_dataset(folder).split("train")


def test_the_contact_sheet_of_a_few_tiles_is_one_row(folder):
    assert Image.open(folder / "contact_sheet.png").height < 2 * 224

import pickle

import numpy as np
import psutil
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from geodata import ORIGIN, UTM, draw_scene, write_raster
from PIL import Image
from rasterio.enums import ColorInterp

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.scene import on_valid_ground, open_scene, overlaps
from navgpt_lite.roads.types import TileSpec

METRE = TileSpec(64, 1.0)


def read(source, tile=METRE):
    with open_scene(source, tile) as scene:
        return scene.read(0, 0, scene.width, scene.height)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {"driver": "COG"}),
        ("a.vrt", {"driver": "VRT"}),
        ("a.jp2", {"driver": "JP2OpenJPEG", "reversible": "YES", "quality": 100}),
        ("vue aérienne.PNG", {"driver": "PNG"}),
    ],
)
def test_every_format_gives_the_same_pixels_and_place(tmp_path, name, options):
    rasterio.shutil.copy(write_raster(tmp_path / "b.tif", draw_scene()), tmp_path / name, **options)
    with open_scene(tmp_path / name, METRE) as scene:
        assert np.array_equal(scene.read(0, 0, 256, 256)[0], draw_scene())
        assert (scene.crs, scene.transform) == (UTM, ORIGIN)


def test_pictures_and_arrays_read_like_files():
    for source in (draw_scene(), Image.fromarray(draw_scene())):
        assert np.array_equal(read(source)[0], draw_scene())
    with pytest.raises(UserError, match="height, width"):
        read(draw_scene().transpose(2, 0, 1))


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "LA"])
def test_grey_palette_and_alpha_become_rgb(tmp_path, mode):
    picture = Image.fromarray(draw_scene()).convert(mode)
    picture.save(tmp_path / "a.png")
    assert np.array_equal(read(tmp_path / "a.png")[0], picture.convert("RGB"))


def test_colour_tags_order_the_bands_and_infrared_is_not_alpha(tmp_path):
    pixels = draw_scene()
    stored = np.dstack([pixels[..., ::-1], np.zeros((256, 256), np.uint8)])
    path = write_raster(tmp_path / "bgrn.tif", stored, photometric="MINISBLACK")
    with rasterio.open(path, "r+") as file:
        file.colorinterp = [ColorInterp[name] for name in ("blue", "green", "red", "undefined")]
    colours, valid = read(path)
    assert np.array_equal(colours, pixels) and valid.all()


def test_eight_bands_need_a_choice_that_spares_ordinary_pictures(tmp_path):
    bands = np.random.default_rng(0).integers(0, 255, (64, 64, 8), np.uint8)
    path, chosen = write_raster(tmp_path / "a.tif", bands), TileSpec(64, 1.0, (5, 3, 2))
    with pytest.raises(UserError, match=r"8 bands.*--bands"):
        read(path)
    assert np.array_equal(read(path, chosen)[0], bands[..., [4, 2, 1]])
    assert np.array_equal(read(draw_scene(), chosen)[0], draw_scene())


@pytest.mark.parametrize(("dtype", "unit"), [(np.uint16, 8), (np.float32, 1 / 255)])
def test_deep_imagery_is_scaled_by_the_recorded_range(tmp_path, dtype, unit):
    path = write_raster(tmp_path / "a.tif", draw_scene().astype(dtype) * unit)
    assert np.array_equal(read(path, TileSpec(64, 1.0, None, (0, 255 * unit)))[0], draw_scene())
    for tile in (METRE, TileSpec(64, 1.0, None, (5000, 9000))):  # none, or one that cannot fit
        assert np.ptp(read(path, tile)[0]) > 250


@pytest.mark.parametrize(
    ("crs", "transform", "size"),
    [
        ("EPSG:4326", Affine(1e-5, 0, 10, 0, -1e-5, 60), (143, 285)),
        ("EPSG:3857", Affine(1, 0, 0, 0, -1, 8_399_738), (128, 128)),
        ("EPSG:2263", Affine(1, 0, 1_000_000, 0, -1, 200_000), (78, 78)),  # in feet
        (UTM, ORIGIN @ Affine.rotation(30) @ Affine.scale(0.5), (128, 128)),
    ],
)
def test_pixels_become_square_ground_metres(tmp_path, crs, transform, size):
    with open_scene(write_raster(tmp_path / "a.tif", draw_scene(), transform, crs), METRE) as scene:
        assert (scene.width, scene.height) == pytest.approx(size, rel=0.02)
        size = scene.width, scene.height
        corners = scene.to_source([np.array([(0, 0), size])])
        assert np.allclose(corners, [(0, 0), (256, 256)], atol=256 / min(size) / 2)
        window = scene.read(11, 23, 40, 40)[0].astype(int)
        assert abs(window - scene.read(0, 0, *size)[0][23:63, 11:51]).max() <= 1


@pytest.mark.parametrize("fill", [0, 255])
def test_untagged_padding_is_not_valid_but_roofs_and_shadows_are(tmp_path, fill):
    pixels = draw_scene(side=512)
    padding = np.add.outer(np.arange(512), np.arange(512)) > 700
    pixels[padding] = pixels[100:200, 100:200] = pixels[:40, 300:340] = fill
    Image.fromarray(pixels).save(tmp_path / "a.jpg", quality=90)
    _, valid = read(tmp_path / "a.jpg")
    assert valid[~padding].mean() > 0.999 and valid[padding].mean() < 0.01
    with open_scene(tmp_path / "a.jpg", METRE) as scene:
        assert not scene.read(400, 400, 16, 16)[1].any()
        assert scene.read(-8, -8, 16, 16)[1].sum() == 64


def test_declared_nodata_is_not_valid_except_for_specks_of_shadow(tmp_path):
    pixels = draw_scene()
    pixels[64:128, 64:128] = pixels[200:204, 200:204] = pixels[180:, :, 0] = 0
    floats = np.where(pixels.any(axis=2, keepdims=True), pixels, np.nan).astype(np.float32)
    for path in (
        write_raster(tmp_path / "a.tif", pixels, nodata=0),
        write_raster(tmp_path / "b.tif", floats),
    ):
        _, valid = read(path)
        assert not valid[64:128, 64:128].any() and (~valid).sum() == 64 * 64


def test_specks_of_a_white_nodata_value_stay_white(tmp_path):
    pixels = draw_scene()
    pixels[100:104, 100:104] = pixels[200, 30] = 255
    for collar_px in 0, 64:
        pixels[:collar_px] = 255
        shown, valid = read(write_raster(tmp_path / f"{collar_px}.tif", pixels, nodata=255))
        assert np.array_equal(shown[collar_px:], pixels[collar_px:])
        assert valid[collar_px:].all() and not valid[:collar_px].any()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_a_truncated_image_is_named(tmp_path, suffix):
    path, good = tmp_path / f"cut{suffix}", write_raster(tmp_path / "good.tif", draw_scene())
    Image.fromarray(draw_scene()).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=r"cut\..* is truncated"):
        read(path)
    assert read(good)[1].all()


def test_imagery_far_too_coarse_is_refused(tmp_path):
    with pytest.raises(UserError, match="30 m, too coarse"):
        read(write_raster(tmp_path / "a.tif", draw_scene(), ORIGIN @ Affine.scale(30)))


def test_a_scene_holds_no_file_and_reads_the_same_in_another_process(tmp_path):
    for source in (write_raster(tmp_path / "a.tif", draw_scene()), draw_scene()):
        with open_scene(source, METRE) as scene:
            sent = pickle.loads(pickle.dumps(scene))
        assert not [file for file in psutil.Process().open_files() if "a.tif" in file.path]
        assert np.array_equal(sent.read(0, 0, 256, 256)[0], draw_scene())
        del sent


def test_lines_are_cut_at_nodata_and_keep_their_vertices():
    valid = np.ones((10, 30), bool)
    valid[:, 10:20] = False
    parts = on_valid_ground([np.array([(95.0, 5), (104, 5), (128, 5)])], valid, (100, 0))
    assert [part[:, 0].tolist() for part in parts] == [[100, 104, 109], [120, 128]]


def test_a_shifted_scene_moves_points_by_its_offset_and_back(tmp_path):
    scene = open_scene(write_raster(tmp_path / "a.tif", draw_scene()), METRE)
    shifted, points = scene.shifted((3, -4)), np.array([(0.0, 0), (100, 50)])
    assert np.allclose(
        shifted.to_map(points, scene.crs), scene.to_map(np.add(points, (3, -4)), scene.crs)
    )
    assert np.allclose(shifted.to_source([points]), [(3, -4), (103, 46)])
    assert np.allclose(shifted.from_map(shifted.to_map(points, scene.crs), scene.crs), points)
    assert np.allclose(shifted.from_source(shifted.to_source([points])), points)


def test_provenance_tells_the_same_place_from_its_neighbour(tmp_path):
    def at(left):
        path = write_raster(
            tmp_path / f"{left}.tif", draw_scene(), ORIGIN @ Affine.translation(left, 0)
        )
        return open_scene(path, METRE).provenance

    Image.fromarray(draw_scene()).save(tmp_path / "a.png")
    saved, other = (
        open_scene(one, METRE).provenance for one in (tmp_path / "a.png", draw_scene()[::-1])
    )
    assert overlaps(saved, open_scene(draw_scene(), TileSpec()).provenance + at(0))
    assert overlaps(at(0), at(100)) and not overlaps(at(0) + saved, at(256) + other)
    assert not overlaps([], at(0))


def test_what_is_no_picture_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"radar\.tif holds no single optical image"):
        read(write_raster(tmp_path / "radar.tif", draw_scene().astype(np.complex64)))
    for image in None, ["a.tif", "b.tif"]:
        with pytest.raises(UserError, match="an image is one path"):
            read(image)

"""Imagery and masks as people really save them give what their clean twins give."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from geodata import ORIGIN, UTM, captions_of, draw_mask, draw_scene, write_raster
from PIL import ExifTags, Image, ImageOps
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.enums import ColorInterp

from navgpt_lite.dataset.builder import build_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.imagery.masks import RoadMask
from navgpt_lite.imagery.pairing import pairing_key
from navgpt_lite.imagery.scene import open_mosaics, open_scene
from navgpt_lite.roads.types import TileSpec

METRE = TileSpec(64, 1.0)
ROAD = draw_mask() > 0
BUILDING = np.zeros_like(ROAD)
BUILDING[180:240, 120:200] = True
HALF_METRE = ORIGIN @ Affine.scale(0.5)


def read(source, tile=METRE, **options):
    with open_scene(source, tile, **options) as scene:
        return scene.read(0, 0, scene.width, scene.height)


def same(one, other):
    return all(map(np.array_equal, one, other))


def mask_of(path, values=()):
    return RoadMask(path, values).read(open_scene(draw_scene(), METRE), (0, 0, 256, 256))


@pytest.mark.parametrize(
    ("road", "building", "value"), [(100, 255, "100"), ((255, 255, 0), (255, 0, 0), "#ffff00")]
)
def test_a_mask_of_several_classes_asks_which_are_roads(tmp_path, road, building, value):
    pixels = ROAD[..., None] * np.uint8(road) + BUILDING[..., None] * np.uint8(building)
    Image.fromarray(pixels.squeeze()).save(tmp_path / "mask.png")
    with pytest.raises(UserError, match=f"several classes: .*{value}.*--road-values"):
        mask_of(tmp_path / "mask.png")
    assert np.array_equal(mask_of(tmp_path / "mask.png", value)[0], ROAD)


@pytest.mark.parametrize("quality", [60, 90])
def test_the_tinted_edges_of_a_coloured_jpeg_mask_are_no_class(tmp_path, quality):
    road = np.add.outer(np.arange(256), np.arange(256)) % 100 < 9
    roads = road[..., None] * np.uint8((255, 255, 0))
    Image.fromarray(roads).save(tmp_path / "roads.jpg", quality=quality)
    assert np.mean(mask_of(tmp_path / "roads.jpg")[0] == road) > 0.99
    roads[BUILDING] = 255, 0, 0
    Image.fromarray(roads).save(tmp_path / "both.jpg", quality=quality)
    with pytest.raises(UserError, match="several classes"):
        mask_of(tmp_path / "both.jpg")


def test_the_classes_of_a_palette_are_named_by_colour_or_index(tmp_path):
    mask = Image.fromarray(np.where(BUILDING, 2, ROAD).astype(np.uint8)).convert("P")
    mask.putpalette([0, 0, 0, 128, 128, 128, 255, 0, 0])
    mask.save(tmp_path / "mask.png")
    with pytest.raises(UserError, match=r"several classes: .*#808080"):
        mask_of(tmp_path / "mask.png")
    for value in "#808080", "1":
        assert np.array_equal(mask_of(tmp_path / "mask.png", value)[0], ROAD)


def test_a_mask_whose_background_is_a_colour_or_no_data(tmp_path):
    coloured = Image.fromarray(ROAD.astype(np.uint8)).convert("P")
    coloured.putpalette([30, 120, 180, 255, 127, 14])
    coloured.save(tmp_path / "palette.png")
    write_raster(tmp_path / "burnt.tif", np.where(ROAD, 1, 255).astype(np.uint8), nodata=255)
    for name in "palette.png", "burnt.tif":
        road, labelled = mask_of(tmp_path / name)
        assert np.array_equal(road, ROAD) and labelled.all()


@pytest.mark.parametrize(("dtype", "fill"), [(np.int16, -9999), (np.uint16, 65535)])
def test_undeclared_fill_is_no_data_and_stays_out_of_the_stretch(tmp_path, dtype, fill):
    pixels = draw_scene().astype(dtype) * 8
    pixels[:, 160:] = fill
    declared = read(write_raster(tmp_path / "declared.tif", pixels, nodata=fill))
    assert same(read(write_raster(tmp_path / "undeclared.tif", pixels)), declared)
    assert declared[1].sum() == 256 * 160


def test_an_alpha_band_counts_wherever_it_is(tmp_path):
    alpha = np.where(np.arange(256) < 160, 255, 0).astype(np.uint8)[None].repeat(256, 0)
    path = write_raster(tmp_path / "a.tif", np.dstack([draw_scene(), draw_scene(), alpha]))
    with rasterio.open(path, "r+") as file:
        file.colorinterp = [*file.colorinterp[:6], ColorInterp.alpha]
    assert np.array_equal(read(path, TileSpec(64, 1.0, (3, 2, 1)))[1], alpha > 0)


def test_another_bit_depth_than_the_models_is_scaled_by_its_own_range(tmp_path, caplog):
    trained = TileSpec(64, 1.0, None, (320, 1840))
    usual, deeper = (
        read(write_raster(tmp_path / f"{unit}.tif", draw_scene().astype(np.uint16) * unit), trained)
        for unit in (8, 256)
    )
    assert np.abs(usual[0].astype(int) - deeper[0]).max() <= 1 and "its own" in caplog.text


def test_control_points_and_a_world_file_give_the_scale_and_place(tmp_path):
    affine = open_scene(write_raster(tmp_path / "affine.tif", draw_scene(), HALF_METRE), METRE)
    corners = [(0, 0), (0, 256), (256, 0), (256, 256)]
    gcps = [GroundControlPoint(y, x, *(HALF_METRE @ (x, y))) for x, y in corners]
    write_raster(tmp_path / "gcp.tif", draw_scene(), None, gcps=gcps)
    Image.fromarray(draw_scene()).save(tmp_path / "world.png")
    (tmp_path / "world.pgw").write_text("0.5\n0\n0\n-0.5\n500000.25\n5299999.75\n")
    for name, crs in ("gcp.tif", None), ("world.png", UTM):
        scene = open_scene(tmp_path / name, METRE, crs)
        assert scene.crs == UTM and scene.transform.almost_equals(affine.transform)
    unplaced = open_scene(tmp_path / "world.png", METRE)
    assert unplaced.width == affine.width == 128 and "--crs" in unplaced.assumed


def test_a_prj_in_latin_1_is_read_and_a_moved_world_file_is_a_change(tmp_path):
    Image.fromarray(draw_scene()).save(path := tmp_path / "a.png")
    wkt = CRS.from_user_input(UTM).to_wkt().replace("UTM zone", "Réseau")
    path.with_suffix(".prj").write_text(wkt, "latin-1")
    scenes, prints = [], []
    for east in 500_000.5, 499_990.5:
        path.with_suffix(".pgw").write_text(f"1\n0\n0\n-1\n{east}\n5299999.5\n")
        scenes.append(open_scene(path, METRE))
        prints.append(scenes[-1].fingerprint_of((0, 0, 64, 64)))
    assert scenes[0].crs == UTM and prints[0] != prints[1]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_is_read_the_way_up_that_viewers_show_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(draw_scene()[:200]).save(tmp_path / "a.jpg", exif=exif, subsampling=0)
    shown = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")), int)
    assert np.abs(read(tmp_path / "a.jpg")[0] - shown).mean() < 1
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:9000])
    with pytest.raises(UserError, match=r"cut\.jpg is truncated"):
        read(tmp_path / "cut.jpg")


def test_tile_folders_are_built_as_the_picture_that_they_were_cut_from(tmp_path):
    for name, pixels in ("images", draw_scene()), ("labels", draw_mask()):
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
        for x, y in np.ndindex(2, 2):
            (folder := tmp_path / name / "18" / str(131_072 + x)).mkdir(parents=True, exist_ok=True)
            part = pixels[128 * y :, 128 * x :][:128, :128]
            Image.fromarray(part).save(folder / f"{131_072 + y}.png")

    def built(suffix):
        images, masks = (tmp_path / f"{name}{suffix}" for name in ("images", "labels"))
        options = {"masks": masks, "tile_size": 64, "split": "test"}
        return sorted(captions_of(build_dataset(images, tmp_path / "out", **options).out).values())

    assert built("") == built(".png")


def test_a_mosaic_spans_crss_and_scales_and_each_image_keeps_its_no_data(tmp_path):
    pixels = draw_scene()
    west = np.where(np.arange(256)[:, None] < 128, pixels, 0).astype(np.uint8)
    write_raster(tmp_path / "west.tif", west, nodata=0)
    east = pixels[:, 120:].repeat(2, 0).repeat(2, 1)
    other_crs = "+proj=tmerc +lon_0=15 +k=0.9996 +datum=WGS84"  # UTM 33, with no false easting
    write_raster(tmp_path / "east.tif", east, Affine(0.5, 0, 120, 0, -0.5, ORIGIN.f), other_crs)
    (mosaic,) = open_mosaics([open_scene(tmp_path / f"{n}.tif", METRE) for n in ("west", "east")])
    joined, valid = mosaic.read(0, 0, 256, 256)
    assert valid.mean() > 0.99 and np.mean((joined[..., 0] > 160) == ROAD) > 0.995


def test_names_pair_without_their_roles_and_keep_a_citys_whole_name():
    assert pairing_key("img_1") == pairing_key("img_1_mask") != pairing_key("img_2_mask")
    assert pairing_key("SN5_roads_train_AOI_9_San_Juan_PS-RGB_chip7") == "aoi_9_san_juan_chip7"


def write_bands(path, pixels, names=None, tags=None):
    with rasterio.open(write_raster(path, pixels), "r+") as file:
        file.descriptions = names or file.descriptions
        file.colorinterp = [ColorInterp[tag] for tag in tags] if tags else file.colorinterp
    return path


@pytest.mark.parametrize(
    "names",
    [
        ("blue", "green", "red", "nir"),
        ("B", "G", "R", "NIR"),
        ("B02 (Blue)", "band_3_green", "Red (630-690 nm)", "Red edge", "Coastal blue", "SWIR"),
    ],
)
@pytest.mark.parametrize("is_tagged", [False, True], ids=["untagged", "default tags"])
def test_bands_are_read_by_their_names(tmp_path, names, is_tagged):
    stored = np.dstack([draw_scene()[..., ::-1], np.zeros((256, 256, len(names) - 3), np.uint8)])
    tags = None if is_tagged else ["gray"] + ["undefined"] * (len(names) - 1)
    pixels, valid = read(write_bands(tmp_path / "a.tif", stored, names, tags))
    assert np.array_equal(pixels, draw_scene()) and valid.all()


@pytest.mark.parametrize(
    ("fourth", "stored", "expected"),
    [
        ("alpha", (3, 2, 1), (1, 2, 3)),
        ("alpha", (4, 3, 2), (1, 2, 3)),
        ("undefined", (4, 1, 2), None),
    ],
)
def test_a_models_bands_give_way_to_a_files_own_but_the_users_do_not(
    tmp_path, fourth, stored, expected
):
    pixels = np.dstack([draw_scene(), np.full((256, 256), 200, np.uint8)])
    path = write_bands(tmp_path / "a.tif", pixels, tags=["red", "green", "blue", fourth])
    shown = pixels[..., np.subtract(expected or stored, 1)]
    assert np.array_equal(read(path, TileSpec(64, 1.0, stored))[0], shown)
    assert np.array_equal(read(path, bands=stored)[0], pixels[..., np.subtract(stored, 1)])
    with pytest.raises(UserError, match="cannot name band 5"):
        read(path, bands=(5, 3, 2))


def test_a_models_bands_do_not_swap_a_picture():
    for image in draw_scene(), Image.fromarray(draw_scene()).convert("RGBA"):
        assert np.array_equal(read(image, TileSpec(64, 1.0, (3, 2, 1)))[0], draw_scene())


@pytest.mark.parametrize(("colour_m", "is_colour"), [(1, True), (2, True), (4, False)])
def test_colour_lies_over_grey_unless_it_is_far_too_coarse(tmp_path, colour_m, is_colour):
    pan = write_raster(tmp_path / "pan.tif", draw_scene(side=512)[..., 0], HALF_METRE)
    pixels = draw_scene()[::colour_m, ::colour_m]
    visual = write_raster(tmp_path / "visual.tif", pixels, ORIGIN @ Affine.scale(colour_m))
    (mosaic,) = open_mosaics([open_scene(path, METRE) for path in (pan, visual)])
    assert np.array_equal(mosaic.read(0, 0, 256, 256)[0], read(visual if is_colour else pan)[0])


@pytest.mark.parametrize("declared_by", ["alpha", "mask", "value", None])
def test_shadow_and_white_beside_a_collar_are_imagery(tmp_path, declared_by):
    pixels, paths = draw_scene(), []
    pixels[40:90, 110:150], pixels[120:130, 100:160] = 1 if declared_by else 9, 255
    for name, own in ("west", np.arange(256) < 131), ("east", np.arange(256) >= 131):
        alpha = np.tile(own * np.uint8(255), (256, 1))
        stored = np.dstack([pixels * own[:, None], *[alpha] * (declared_by == "alpha")])
        nodata = 0 if declared_by == "value" else None
        paths.append(write_raster(tmp_path / f"{name}.tif", stored, nodata=nodata))
        if declared_by == "mask":
            with rasterio.open(paths[-1], "r+") as file:
                file.write_mask(alpha)
        assert np.array_equal(read(paths[-1])[1], alpha > 0)
    (mosaic,) = open_mosaics([open_scene(path, METRE) for path in paths])
    joined, valid = mosaic.read(0, 0, 256, 256)
    assert valid.all() and np.array_equal(joined, pixels)


@pytest.mark.parametrize("has_collar", [True, False])
def test_plain_white_is_imagery_only_if_the_alpha_band_is_in_use(tmp_path, has_collar):
    pixels = np.dstack([draw_scene(), np.full((256, 256), 255, np.uint8)])
    pixels[96:, 96:], pixels[:32, :32, 3] = 255, 0 if has_collar else 255
    assert read(write_raster(tmp_path / "a.tif", pixels))[1][200, 200] == has_collar


@pytest.mark.parametrize("resolution_m", [1e-6, 0.005])
def test_an_absurdly_fine_resolution_is_refused(resolution_m):
    with pytest.raises(UserError, match=r"too fine.*--resolution"):
        open_scene(draw_scene(), METRE, resolution_m=resolution_m)

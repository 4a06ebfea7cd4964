"""Road files, masks and captions, and how they pair with images."""

import json
import sys
import zipfile

import numpy as np
import pytest
import shapely
from affine import Affine
from geodata import (
    ORIGIN,
    ROADS,
    TILE_PX,
    UTM,
    captions_of,
    draw_mask,
    draw_scene,
    on_map,
    share_on_roads,
    write_geojson,
    write_layer,
    write_osm,
    write_raster,
)
from PIL import Image

from navgpt_lite.dataset.builder import build_dataset, with_roads
from navgpt_lite.dataset.scenes import LabelledImage
from navgpt_lite.dataset.storage import open_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.imagery.pairing import find_files, pairing_key
from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.roads.captions import NO_ROADS, ROAD_FOUND
from navgpt_lite.roads.geometry import to_shapely
from navgpt_lite.roads.types import TileSpec, lines_of
from navgpt_lite.vectors.formats import read_roads
from navgpt_lite.vectors.tables import read_pixel_csv

ONE_ROAD = "Found 1 road. Image coordinates are as follows: [[(19, 14), (63, 27)]]"


@pytest.fixture
def grid(tmp_path):
    """Return the captions of the scene's grid of tiles, from any labels."""
    scene = write_raster(tmp_path / "scene.tif", draw_scene())

    def captions(images=scene, **options):
        options = {"tile_size": TILE_PX, "split": "test"} | options
        return captions_of(build_dataset(images, tmp_path / "out", **options).out)

    return captions


@pytest.fixture
def expected(grid, tmp_path):
    return grid(roads=write_geojson(tmp_path / "clean.geojson"))


def as_windows_saves(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    return path


def test_every_format_and_crs_gives_the_same_captions(grid, expected, tmp_path):
    shapefile = write_layer(tmp_path / "a.shp", on_map(crs=UTM), UTM)
    with zipfile.ZipFile(tmp_path / "Roads.ZIP", "w") as archive:
        for part in tmp_path.glob("a.*"):
            archive.write(part, f"export/{part.name}")
    text = (tmp_path / "clean.geojson").read_text()
    for roads in (
        shapefile,
        tmp_path / "Roads.ZIP",
        write_layer(tmp_path / "b.gpkg", on_map(crs="EPSG:3857"), "EPSG:3857"),
        as_windows_saves(tmp_path / "mes données" / "Rues é.GEOJSON", text).parent,
        write_osm(tmp_path / "c.osm", [(road, {"highway": "primary"}) for road in on_map()]),
    ):
        assert grid(roads=roads) == expected, roads


def test_roads_join_from_one_file_to_another(grid, tmp_path):
    main, side = np.array([[(0, 30.2), (256, 30.2)], [(20.2, 30.2), (20.2, 256)]])
    write_geojson(tmp_path / "roads/main.geojson", on_map([main]))
    write_layer(tmp_path / "roads/side.gpkg", on_map([side], UTM), UTM)
    assert grid(roads=tmp_path / "roads")["scene_0_0"].startswith("Found 3 roads")


def test_several_layers_are_read_from_whichever_file_has_them(grid, expected, tmp_path):
    lines = on_map(crs=UTM)
    for name, own in {"main": lines[:2], "rivers": [lines[2] + 9], "minor": lines[2:4]}.items():
        town = write_layer(tmp_path / "town.gpkg", own, UTM, layer=name)
    roads = [town, write_geojson(tmp_path / "more.geojson", on_map()[4:])]
    assert grid(roads=roads, layer=["main", "minor"]) == expected
    with pytest.raises(UserError, match="no layer 'mian'"):
        grid(roads=roads, layer=["mian", "minor"])


def test_an_exclamation_mark_in_a_path_names_no_archive(grid, expected, tmp_path):
    roads = write_geojson(tmp_path / "work" / "a.geojson").parent
    write_layer(roads / "b.shp", on_map(crs=UTM), UTM)
    write_layer(roads / "c.gpkg", on_map(crs=UTM), UTM)
    write_osm(roads / "d.osm", [(road, {"highway": "primary"}) for road in on_map()])
    folder = roads.rename(tmp_path / "!work")
    for name in ("a.geojson", "b.shp", "c.gpkg", "d.osm"):
        assert grid(roads=folder / name) == expected, name


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every name is Unicode")
def test_a_name_that_is_not_utf8_is_refused_and_shown_harmlessly(grid, tmp_path):
    roads = write_geojson(tmp_path / "caf\udce9\x1b[2J.geojson")
    for inputs in ({"roads": roads}, {"masks": roads}):
        with pytest.raises(UserError, match=r"caf\?\?\[2J\.geojson is not UTF-8"):
            grid(**inputs)


def test_deep_nesting_is_refused(grid, tmp_path):
    (path := tmp_path / "a.json").write_text(
        '{"type": "GeometryCollection", "geometries": [' * 9999
    )
    for inputs in ({"roads": path}, {"captions": path}):
        with pytest.raises(UserError, match=r"a\.json is"):
            grid(**inputs)


def test_pixel_roads_give_the_same_captions(grid, expected, tmp_path):
    rows = [f'scene,"{shapely.LineString(road)}"' for road in ROADS]
    table = as_windows_saves(tmp_path / "a.CSV", "\n".join(["ImageId,WKT_Pix", *rows]))
    assert grid(roads=table).items() >= expected.items()
    Image.fromarray(draw_scene()).save(tmp_path / "scene.png")
    assert grid(tmp_path / "scene.png", roads=write_geojson(tmp_path / "a.json", ROADS)) == expected
    with pytest.raises(UserError, match="another size"):
        grid(write_raster(tmp_path / "half/scene.tif", draw_scene()[:128, :128]), roads=table)


def test_a_table_and_a_road_file_are_both_used(grid, tmp_path, caplog):
    main, side = np.array([[(0, 30.2), (256, 30.2)], [(20.2, 30.2), (20.2, 256)]])
    rows = [f'{name},"{shapely.LineString(main)}"' for name in ("scene", "plain")]
    (table := tmp_path / "a.csv").write_text("\n".join(["ImageId,WKT_Pix", *rows]))
    Image.fromarray(draw_scene()).save(tmp_path / "plain.png")
    far = write_geojson(tmp_path / "far.geojson", [road + 0.05 for road in on_map()])
    roads = [table, write_layer(tmp_path / "b.gpkg", on_map([side], UTM), UTM), far]
    captions = grid([tmp_path / "scene.tif", tmp_path / "plain.png"], roads=roads)
    assert captions["scene_0_0"].startswith("Found 3 roads")
    assert captions["plain_0_0"].startswith("Found 1 road")
    assert "No road of far.geojson lies on the imagery" in caplog.text


def test_multi_part_3d_empty_and_repeated_geometries_are_fine(grid, expected, tmp_path, caplog):
    high = [[[x, y, 300] for x, y in road.tolist()] for road in on_map()]
    extras = [
        {"type": "MultiLineString", "coordinates": high},
        {"type": "LineString", "coordinates": []},
        {"type": "LineString", "coordinates": high[0][:1]},
        {"type": "Point", "coordinates": high[0][0]},
        None,
    ]
    assert grid(roads=write_geojson(tmp_path / "a.geojson", on_map()[2:], extras)) == expected
    assert "Skipped 2 feature(s)" in caplog.text


def test_ground_beyond_the_labels_is_not_taught_as_empty(grid, tmp_path):
    west = write_geojson(tmp_path / "scene.geojson", on_map([road * (0.5, 1) for road in ROADS]))
    assert {name.split("_")[1] for name in grid(roads=west)} == {"0", "64"}
    assert grid(roads=west, complete=True)["scene_192_0"] == NO_ROADS

    (left, top), (middle, bottom) = on_map([np.array([(0, 0), (129, 256)])])[0]
    bounds = f'<bounds minlon="{left}" minlat="{bottom}" maxlon="{middle}" maxlat="{top}"/>'
    extract = write_osm(tmp_path / "a.osm", [(r, {"highway": "road"}) for r in on_map()], bounds)
    assert {name.split("_")[1] for name in grid(roads=extract)} == {"0", "64"}

    mask = draw_mask() // 255
    mask[:, 128:] = 255
    captions = grid(masks=write_raster(tmp_path / "mask.tif", mask, nodata=255))
    assert {name.split("_")[1] for name in captions} == {"0", "64"}


def test_a_single_road_still_gives_its_tiles(grid, tmp_path):
    captions = grid(roads=write_geojson(tmp_path / "a.geojson", on_map()[:1]))
    assert len(captions) == 4 and NO_ROADS not in captions.values()


def test_the_gap_between_two_districts_is_not_taught_as_empty(grid, tmp_path):
    scene = write_raster(tmp_path / "wide.tif", np.tile(draw_scene(), (1, 3, 1)))
    both = [*ROADS, *(road + np.array([512, 0]) for road in ROADS)]
    captions = grid(scene, roads=write_geojson(tmp_path / "a.geojson", on_map(both)))
    columns = {int(name.split("_")[1]) // 256 for name in captions}
    assert columns == {0, 2} and NO_ROADS in captions.values()


def test_one_file_of_roads_cut_to_scattered_chips_labels_each_whole(grid, tmp_path, caplog):
    corners = [np.array([2000 * index, 0]) for index in range(3)]
    for index, corner in enumerate(corners):
        place = ORIGIN @ Affine.translation(*corner)
        write_raster(tmp_path / f"chips/{index}.tif", draw_scene(), place)
    roads = [*ROADS, *(road + corners[1] for road in ROADS[2:4])]
    path = write_geojson(tmp_path / "all.geojson", on_map(roads))
    assert set(grid(tmp_path / "chips", roads=path, tile_size=224)) == {
        f"{chip}_{x}_{y}" for chip in "01" for x in (0, 32) for y in (0, 32)
    }
    assert "enclose little" not in caplog.text


def test_the_ground_between_two_through_roads_is_empty(grid, tmp_path):
    captions = grid(roads=write_geojson(tmp_path / "a.geojson", on_map()[:2]))
    assert captions["scene_64_64"] == NO_ROADS


def test_a_labelled_patch_smaller_than_a_tile_does_not_label_the_tile(grid, tmp_path):
    patch = write_geojson(tmp_path / "a.geojson", on_map([road / 5 + 40 for road in ROADS]))
    with pytest.raises(UserError, match=r"no whole tile.*complete="):
        grid(roads=patch)
    assert len(grid(roads=patch, complete=True)) == 16


def test_a_world_file_takes_its_crs_from_the_roads_or_the_flag(grid, expected, tmp_path):
    Image.fromarray(draw_scene()).save(image := tmp_path / "scene.png")
    (tmp_path / "scene.pgw").write_text("1\n0\n0\n-1\n500000.5\n5299999.5\n")
    assert grid(image, roads=write_layer(tmp_path / "a.gpkg", on_map(crs=UTM), UTM)) == expected
    assert grid(image, roads=tmp_path / "clean.geojson", crs=UTM) == expected
    with pytest.raises(UserError, match=r"scene\.png has no CRS.*crs="):
        grid(image, roads=tmp_path / "clean.geojson")


@pytest.mark.parametrize(
    ("roads", "message"),
    [
        ([road + 1 for road in on_map()], r"touches.*\n  roads: x 16.* image: x 15"),
        ([road[:, ::-1] for road in on_map()], "axes look swapped"),
        (on_map(crs=UTM), r"has no CRS.*crs="),
        ([], "no lines"),
    ],
)
def test_misplaced_roads_get_their_cause(grid, tmp_path, roads, message):
    with pytest.raises(UserError, match=message):
        grid(roads=write_geojson(tmp_path / "a.geojson", roads))


def test_unusable_road_files_get_their_cause(grid, tmp_path):
    square = shapely.box(15, 47, 16, 48).__geo_interface__
    with pytest.raises(UserError, match="polygons, not lines"):
        grid(roads=write_geojson(tmp_path / "a.geojson", [], [square]))
    with pytest.raises(UserError, match="damaged"):
        grid(
            roads=write_geojson(
                tmp_path / "a.geojson", [np.full(road.shape, "x") for road in on_map()]
            )
        )
    Image.fromarray(draw_scene()).save(tmp_path / "plain.png")
    with pytest.raises(UserError, match=r"plain\.png has no georeferencing"):
        grid(tmp_path / "plain.png", roads=write_geojson(tmp_path / "a.geojson"))
    ways = [(road, {"highway": "road"}) for road in on_map()]
    shapefile = write_layer(tmp_path / "a.shp", on_map(), "EPSG:4326")
    for path in (tmp_path / "a.geojson", write_osm(tmp_path / "a.osm", ways), shapefile):
        path.write_bytes(path.read_bytes()[:-60])
        with pytest.raises(UserError, match="is truncated"):
            grid(roads=path)


@pytest.mark.parametrize("name", ["ones.png", "full.png", "red.png", "palette.png", "noisy.jpg"])
def test_masks_of_any_spelling_give_the_roads(grid, tmp_path, name):
    mask = draw_mask()
    red = Image.fromarray(np.dstack([mask // 2, 0 * mask, 0 * mask]))
    pictures = {
        "ones.png": Image.fromarray(mask // 255),
        "red.png": red,
        "palette.png": red.quantize(2),
    }
    pictures.get(name, Image.fromarray(mask)).save(tmp_path / name)
    captions = grid(masks=tmp_path / name)
    assert captions["scene_64_0"].startswith("Found 4 roads")
    assert list(captions.values()).count(NO_ROADS) == 3
    assert share_on_roads(open_dataset(tmp_path / "out").split("test")) > 0.97


def test_thin_lines_of_a_fine_mask_survive_resampling(grid, tmp_path):
    roads, fine = [road * 4 for road in ROADS], ORIGIN @ Affine.scale(0.25)
    image = write_raster(tmp_path / "a.tif", draw_scene(roads, 1024), fine)
    mask = write_raster(tmp_path / "b.tif", draw_mask(roads, 1024, width=1), fine)
    assert grid(image, masks=mask)["a_64_0"].startswith("Found 4 roads")


@pytest.mark.parametrize(
    ("mask", "transform", "message"),
    [
        (draw_mask()[:200], ORIGIN, "256 x 200 px"),
        (draw_mask(), ORIGIN @ Affine.translation(9, 0), "covers x 500009"),
        (255 - draw_mask(), ORIGIN, "inverted"),
        (draw_scene(), ORIGIN, "like a photograph"),
        (draw_mask() // 255 + np.eye(256, dtype=np.uint8), ORIGIN, "several classes"),
    ],
)
def test_unusable_masks_get_their_cause(grid, tmp_path, mask, transform, message):
    with pytest.raises(UserError, match=message):
        grid(masks=write_raster(tmp_path / "mask.tif", mask, transform))


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("104_sat", "104_mask"),
        ("Image-7", "LABEL-7"),
        ("région", "re\u0301gion_gt"),
        ("RGB-PanSharpen_AOI_2_Vegas_img10", "spacenetroads_AOI_2_Vegas_img10"),
        ("SN3_train_AOI_3_Paris_PS-RGB_img1", "SN3_train_AOI_3_Paris_geojson_roads_img1"),
    ],
)
def test_usual_spellings_pair(image, labels):
    assert pairing_key(image) == pairing_key(labels) != pairing_key(f"{labels}0")


def test_folders_pair_by_name_or_place_and_the_unpaired_are_named(grid, tmp_path, caplog):
    folder = tmp_path / "both"
    for index, (image, mask) in enumerate([("1_sat", "1_mask"), ("east", "x_mask"), ("lone", "")]):
        place = ORIGIN @ Affine.translation(256 * index, 0)
        write_raster(folder / f"{image}.TIF", draw_scene(), place)
        if mask:
            write_raster(folder / f"{mask}.tif", draw_mask(), place)
    assert {name.rsplit("_", 2)[0] for name in grid(folder, masks=folder)} == {"1_sat", "east"}
    assert "lone.TIF" in caplog.text
    with pytest.raises(UserError, match="no image pairs"):
        grid(folder / "lone.TIF", masks=folder)
    write_raster(folder / "\x1b[2J.tif", draw_scene(), None, None)
    grid(folder, masks=folder)
    assert "?[2J.tif" in caplog.messages[-1]
    twin = write_raster(tmp_path / "1_sat.tif", draw_scene())
    with pytest.raises(UserError, match="both named after"):
        grid([folder, twin], masks=folder)


@pytest.fixture
def captioned(tmp_path):
    """Build from a caption file's text and the images 1, 2 and 3."""
    for name in "123":
        write_raster(tmp_path / f"image/{name}.JPG", draw_scene()[:64, :64], None, None, "JPEG")

    def build(text, **options):
        path = as_windows_saves(tmp_path / "mes légendes" / "a.JSON", text)
        return build_dataset(tmp_path / "image", tmp_path / "out", captions=path, **options).out

    return build


def test_all_three_caption_layouts_read_alike(captioned):
    wanted = {"1": ONE_ROAD, "2": NO_ROADS, "3": ROAD_FOUND}
    records = [{"image_id": int(name), "caption": text} for name, text in wanted.items()]
    lines = "\n".join(map(json.dumps, records))
    for text in (json.dumps(records), json.dumps({"annotations": records}), lines):
        out = captioned(text.replace("follows: ", "follows:\n    "))
        assert captions_of(out) == wanted
    assert (open_dataset(out).tile.size_px, len(open_dataset(out).splits)) == (64, 3)
    assert captions_of(captioned(lines, tile_size=32))["1"].endswith("[[(10, 7), (31, 14)]]")


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([("2", "Found 2 roads.")], "image_id '2' in .*should be"),
        ([("2", ONE_ROAD.replace("63", "640"))], "64 x 64 px.*image_id '2' reaches 640"),
        ([("2", NO_ROADS), ("2", ONE_ROAD)], "'2' .* appears twice"),
        ([("2", "Found " * 20_000)], "'2' .* over the limit of 100,000 characters"),
        ([("9", NO_ROADS)], r"no image pairs.*\n.*\n  labels: '9'"),
    ],
)
def test_a_bad_caption_is_named_by_its_id(captioned, records, message):
    with pytest.raises(UserError, match=message):
        captioned(json.dumps([{"image_id": name, "caption": text} for name, text in records]))


def test_an_empty_share_takes_only_from_training_captions(captioned, tmp_path):
    for name in range(4, 41):
        write_raster(tmp_path / f"image/{name}.tif", draw_scene()[:64, :64], None, None)

    def sizes(with_roads, **options):
        texts = [ONE_ROAD] * with_roads + [NO_ROADS] * (40 - with_roads)
        records = [{"image_id": n, "caption": text} for n, text in enumerate(texts, 1)]
        dataset = open_dataset(captioned(json.dumps(records), **options))
        return [len(dataset.split(name)) for name in dataset.splits]

    assert sizes(20) == sizes(0, empty_share=0) == sizes(0, empty_share=0.4) == [32, 4, 4]
    assert sizes(20, empty_share=0, split="test") == [40]
    train, *held_out = sizes(20, empty_share=0)
    assert train <= 18 and held_out == [4, 4]


def test_an_option_that_would_do_nothing_is_refused(captioned, grid, tmp_path):
    with pytest.raises(UserError, match="crops= has no effect on captions"):
        captioned("[]", crops=5)
    mask = write_raster(tmp_path / "mask.tif", draw_mask())
    with pytest.raises(UserError, match="where= has no effect on masks"):
        grid(masks=mask, where="lanes > 1")
    with pytest.raises(UserError, match="image_resolution_m= has no effect on georeferenced"):
        grid(masks=mask, image_resolution_m=0.5)
    with pytest.raises(UserError, match="masks are files, not URLs"):
        grid(masks="http://127.0.0.1/mask.tif")
    with pytest.raises(UserError, match="max_tiles= has no effect on masks"):
        grid(masks=mask, max_tiles=3)


def test_spacenet_roads_land_within_half_a_pixel_of_the_challenge_table(shared):
    folder, tile = shared / "data/spacenet", TileSpec(224, 1.0)
    table = read_pixel_csv(folder / "roads_pixel_wkt.csv")
    table = {pairing_key(name): roads for name, roads in table.items() if roads}
    files = [read_roads(path) for path in find_files(folder / "roads", (".geojson",))]
    images = list(map(LabelledImage, find_files(folder / "rgb", (".tif",))))
    sources = with_roads(images, files, [], tile, whole=False)
    assert len(sources) == len(table)
    for source in sources:
        with open_scene(source.image, tile) as scene:
            ours = shapely.multilinestrings(to_shapely(scene.to_source(lines_of(source.roads))))
        theirs = shapely.multilinestrings(to_shapely(table[pairing_key(source.image.stem)]))
        assert shapely.hausdorff_distance(ours, theirs) < 0.5, source.image.name


def test_the_spacenet_table_fits_the_coarser_multispectral_chips(grid, shared):
    folder = shared / "data/spacenet"
    options = {"images": folder / "multispectral", "bands": (5, 3, 2), "tile_size": 224}
    assert grid(roads=folder / "roads_pixel_wkt.csv", **options) == grid(
        roads=folder / "roads", **options
    )


def test_pictures_of_a_stated_scale_are_resampled_with_their_masks(tmp_path):
    Image.fromarray(draw_scene()).save(image := tmp_path / "a.png")
    Image.fromarray(draw_mask()).save(mask := tmp_path / "a_mask.png")
    options = {"tile_size": TILE_PX, "split": "test", "image_resolution_m": 0.5}
    dataset = open_dataset(build_dataset(image, tmp_path / "out", masks=mask, **options).out)
    assert dataset.tile.resolution_m == 1
    assert len(dataset.split("test")) == 4  # of 16 at the picture's own scale
    assert share_on_roads(dataset.split("test")) > 0.8


def test_a_folder_of_masks_alone_is_not_taken_for_imagery(grid, tmp_path):
    folder = write_raster(tmp_path / "masks/1_mask.tif", draw_mask()).parent
    with pytest.raises(UserError, match="names no image, or only the masks"):
        grid(folder, masks=folder)


def test_a_missing_caption_file_is_a_users_error(grid, tmp_path):
    with pytest.raises(UserError, match=r"none\.json is not a file"):
        grid(captions=tmp_path / "none.json")


def test_a_plain_picture_among_georeferenced_ones_is_named_with_its_assumed_scale(
    grid, tmp_path, caplog
):
    plain = write_raster(tmp_path / "plain.tif", draw_scene(), None, None)
    masks = [write_raster(tmp_path / "scene_mask.tif", draw_mask())]
    masks += [write_raster(tmp_path / "plain_mask.tif", draw_mask(), None, None)]
    grid([tmp_path / "scene.tif", plain], masks=masks, image_resolution_m=1)
    assert "Took" not in caplog.text
    grid([tmp_path / "scene.tif", plain], masks=masks)
    assert "Took plain.tif to be at 1 m" in caplog.text

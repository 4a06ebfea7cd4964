"""Finding the files and imagery that a user names, and pairing images with labels by name."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from more_itertools import always_iterable

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.raster import RASTER_SUFFIXES, is_tile_folder
from navgpt_lite.imagery.service import is_service, url_template
from navgpt_lite.imagery.web import host_of, is_url, name_of

Paths = str | Path | Sequence[str | Path]
Named = TypeVar("Named", bound=str | Path)

_PRODUCT = "ms|mul|pan|rgb|ps|geojson|roads?|speed|masks?|labels?"  # what follows a city's name
SPACENET_CHIP = re.compile(
    rf"(aoi_\d+_[a-z]+(?:_(?!(?:{_PRODUCT})_)[a-z]+(?=_))*).*_((?:img|chip)\d+)", re.IGNORECASE
)
LISTED_NAMES = 3
OVERLAY_SUFFIX = ".overlay.png"

_ROLE = "sat|img|images?|rgb|masks?|labels?|gt|map|roads?"
_AFFIX = re.compile(rf"^(?:(?:{_ROLE})[_\- .])+|(?:[_\- .](?:{_ROLE}))+$")


def find_files(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the file that is named, or those with one of `suffixes` in the folder."""
    if not path.exists():
        raise UserError(f"there is no file or folder at {path}. Check the path.")
    if not path.is_dir():
        return [path]
    shown = [file for file in sorted(path.iterdir()) if not file.name.startswith(".")]
    if files := [file for file in shown if file.name.lower().endswith(suffixes)]:
        return files
    raise UserError(
        f"{path} holds no file that ends in {', '.join(suffixes)}. "
        "Name the files themselves, or the folder that holds them."
    )


def pairing_key(name: str) -> str:
    """Return what an image's name and its labels' name have in common."""
    name = unicodedata.normalize("NFC", name).casefold()
    chip = SPACENET_CHIP.search(name)
    return "_".join(chip.groups()) if chip else _AFFIX.sub("", name)


def pair_by_name(images: list[Path], labels: list[Path]) -> dict[Path, Path]:
    """Return the label file of each image that has one."""
    named: dict[str, list[Path]] = {}
    for path in labels:
        named.setdefault(pairing_key(path.stem), []).append(path)
    pairs, seen = {}, dict[str, Path]()
    for image in images:
        key = pairing_key(image.stem)
        matches = named.get(key, [])
        if matches and seen.setdefault(key, image) != image and not SPACENET_CHIP.search(key):
            raise UserError(
                f"{seen[key]} and {image} are both named after {matches[0]}. Rename one."
            )
        if len(matches) > 1:
            raise UserError(f"{listed(matches)} are each named after {image}. Keep one of them.")
        if matches:
            pairs[image] = matches[0]
    return pairs


def separate(images: Sequence[Named], masks: list[Path]) -> tuple[list[Named], list[Path]]:
    """Tell images from masks where one folder holds both, as `1_sat.jpg` and `1_mask.png`."""
    both = {Path(path).resolve() for path in images} & {path.resolve() for path in masks}

    def is_mask(path: Path) -> bool:
        return bool({"mask", "label", "gt", "map"} & set(re.split(r"[_\- .]", path.stem.lower())))

    return (
        [one for one in images if Path(one).resolve() not in both or not is_mask(Path(one))],
        [path for path in masks if path.resolve() not in both or is_mask(path)],
    )


def listed(paths: Iterable[Path | str]) -> str:
    """Return the first few names, for a message."""
    names = [path.name if isinstance(path, Path) else repr(path) for path in paths]
    more = f" and {len(names) - LISTED_NAMES:,} more" if len(names) > LISTED_NAMES else ""
    return ", ".join(names[:LISTED_NAMES]) + more


def find_images(paths: Paths) -> list[Path | str]:
    """Return the images named, once each. A z/x/y folder is one image, and a URL stays a str."""
    found: dict[Path | str, Path | str] = {}
    for given in always_iterable(paths):
        if is_url(given):
            found[given] = given
            continue
        path = Path(given).expanduser()
        files = [path] if is_tile_folder(path) else find_files(path, RASTER_SUFFIXES)
        # A folder of images may hold the overlays of an earlier run.
        files = [file for file in files if not file.name.endswith(OVERLAY_SUFFIX)] or files
        found |= {file.resolve(): file for file in files}
    return list(found.values())


def find_service(images: Paths) -> str | None:
    """Return the URL of the service that `images` names, or None if it names images."""
    names = list(always_iterable(images))
    if not any(map(is_service, names)):
        return None
    if len(names) > 1:
        raise UserError("a service is one http(s) URL, with no other image. Build them apart.")
    return url_template(str(names[0]))


def image_name(image: Path | str) -> str:
    """Return a file's name or a service's host, which holds no key."""
    if not is_url(image):
        return Path(image).name
    return host_of(str(image)) if is_service(image) else name_of(str(image))

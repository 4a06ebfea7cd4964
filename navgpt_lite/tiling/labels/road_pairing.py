"""Which road files belong to which image: its own by name, or else all that lie on it."""

from rasterio.crs import CRS

from navgpt_lite.geo.pairing import SPACENET_CHIP, pair_by_name
from navgpt_lite.geo.scene import Scene
from navgpt_lite.road_files.road_file import RoadFile
from navgpt_lite.tiling.labels.labelled_image import Image, named
from navgpt_lite.tiling.labels.road_index import RoadIndex


class RoadPairing:
    def __init__(self, files: list[RoadFile], images: list[Image], crs: CRS | None = None) -> None:
        indexes = {file.path: RoadIndex(file, crs) for file in files}
        self._several = len(images) > 1
        self._named = pair_by_name(list(map(named, images)), list(indexes))
        # A lone file may be named after its image, and still have been drawn on a part of it.
        self._owned = {
            path: indexes.pop(path)
            for path in set(self._named.values())
            if len(files) > 1 or SPACENET_CHIP.search(path.stem)
        }
        self.shared = list(indexes.values())

    def own(self, image: Image) -> RoadIndex | None:
        """Return the file that labels this image, whole, and no other."""
        path = self._named.get(named(image))
        return self._owned.get(path) if path else None

    def indexes(self, scene: Scene, image: Image | None) -> list[RoadIndex]:
        """Return the files whose roads may lie on the scene of `image`, or on a mosaic."""
        if image is None:
            return [*self.shared, *(self._owned[path] for path in sorted(self._owned))]
        if own := self.own(image):
            return [own]
        if scene.crs or not self._several:
            return self.shared
        path = self._named.get(named(image))  # pixels fit any image, so only a name can tell
        return [one for one in self.shared if one.file.path == path or not one.file.maybe_pixels]

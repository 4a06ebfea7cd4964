"""A part of a scene, which is itself a scene."""

from affine import Affine

from navgpt_lite.geo.nodata import Mask
from navgpt_lite.geo.scene import Scene
from navgpt_lite.roads.tile import Pixels


class Crop(Scene):
    """The tile of `whole` most nearly centred on (x, y), or all of it if it is no larger.

    Its own pixels start at (0, 0), and convert to the file's pixels and the map as before.
    """

    def __init__(self, whole: Scene, x: float, y: float) -> None:
        super().__init__(whole.file, whole.name, whole.tile, whole.crs)
        self.whole = whole
        self.width = min(whole.width, whole.tile.size_px)
        self.height = min(whole.height, whole.tile.size_px)
        self.left = min(max(0, round(x - self.width / 2)), whole.width - self.width)
        self.top = min(max(0, round(y - self.height / 2)), whole.height - self.height)
        shift = Affine.translation(self.left, self.top)
        self.scale, self.transform = whole.scale @ shift, whole.transform @ shift
        self.pixels, self.valid = self.read(0, 0, self.width, self.height)

    def read(self, x: int, y: int, width: int, height: int) -> tuple[Pixels, Mask]:
        return self.whole.read(self.left + x, self.top + y, width, height)

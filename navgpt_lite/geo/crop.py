"""One tile of a scene, which is itself a scene."""

from navgpt_lite.geo.scene import Scene


class Crop(Scene):
    """The tile of `whole` most nearly centred on (x, y), or all of it if it is no larger."""

    def __init__(self, whole: Scene, x: float, y: float) -> None:
        super().__init__(whole.sources, whole.tile, whole.aoi)
        self.whole = whole
        self.width = min(whole.width, whole.tile.size_px)
        self.height = min(whole.height, whole.tile.size_px)
        self.left = min(max(0, round(x - self.width / 2)), whole.width - self.width)
        self.top = min(max(0, round(y - self.height / 2)), whole.height - self.height)
        self.origin = whole.origin[0] + self.left, whole.origin[1] + self.top
        self.pixels, self.valid = self.read(0, 0, self.width, self.height)

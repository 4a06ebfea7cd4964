"""A PIL image or an array."""

import hashlib

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from rasterio.enums import ColorInterp

from navgpt_lite.errors import UserError
from navgpt_lite.geo.colours import choose_bands
from navgpt_lite.geo.patch import Box, Patch, slices
from navgpt_lite.geo.sources.source import Source


class Picture(Source):
    def __init__(self, image: Image.Image | NDArray, bands: tuple[int, ...] | None) -> None:
        has_alpha = False
        if isinstance(image, Image.Image):
            image = ImageOps.exif_transpose(image)
            if not image.mode.startswith(("I", "F")):
                has_alpha = image.has_transparency_data
                image = image.convert("RGBA" if has_alpha else "RGB")
        given = np.asarray(image)
        array = np.atleast_3d(given)
        if given.ndim not in (2, 3) or not array.size or array.shape[2] > min(array.shape[:2]):
            raise UserError(f"an image array is (height, width[, bands]), not {given.shape}.")
        height, width, self.count = array.shape
        self.name, self.size = "image", (width, height)
        self.bands = choose_bands(self.name, [ColorInterp.undefined] * self.count, bands)
        values = array.take(np.subtract(self.bands, 1), axis=2)
        if values.dtype in (bool, np.float16):
            values = values.astype(np.float32)
        self.channels, self.dtype = len(self.bands), values.dtype
        self._whole = Patch.of(
            values, array[..., 3] > 0 if has_alpha else np.ones((height, width), bool)
        )

    def read(self, box: Box) -> Patch:
        part = slices(box, (0, 0, *self.size))
        return Patch.of(self._whole.values[part].copy(), self._whole.present[part])

    def identity(self) -> object:
        data = self._whole.values.tobytes() + self._whole.present.tobytes()
        return self.size, self.dtype, hashlib.sha256(data).hexdigest()

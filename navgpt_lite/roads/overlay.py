"""Roads drawn over their image."""

from PIL import Image, ImageDraw

from navgpt_lite.roads.geometry import degrees
from navgpt_lite.roads.road import Lines
from navgpt_lite.roads.tile import Pixels

# Orange and sky blue stay distinct with any colour blindness.
ROAD_COLOUR = "#ff9d00"
TRUTH_COLOUR = "#35c3ff"
NODE_COLOUR = "#ffffff"
OUTLINE_COLOUR = "#000000"
LINE_PX = 2
LARGE_IMAGE_PX = 1000  # lines thicken by a pixel for each of these


def overlay(image: Pixels, roads: Lines, truth: Lines | None = None) -> Image.Image:
    """Return `image`, at its own size, with `roads` in orange over a wider `truth` in blue.

    A white dot marks each junction and dead end of `roads`.
    """
    picture = Image.fromarray(image).convert("RGB")
    pen = ImageDraw.Draw(picture)
    width = LINE_PX + max(picture.size) // LARGE_IMAGE_PX
    for lines, colour, line_px in (
        (truth, TRUTH_COLOUR, 2 * width + 1),
        (roads, ROAD_COLOUR, width),
    ):
        for line in lines or []:
            pen.line(line.ravel().tolist(), colour, line_px, joint="curve")
    for node in degrees(roads):
        pen.circle(node, width + 0.5, NODE_COLOUR, OUTLINE_COLOUR)
    return picture

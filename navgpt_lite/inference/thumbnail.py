"""A tile and its roads as coloured text, two square pixels to a character."""

import numpy as np
from PIL import Image, ImageDraw
from rich.color import Color
from rich.style import Style
from rich.text import Text

from navgpt_lite.roads.drawing import NODE_COLOUR, ROAD_COLOUR, TRUTH_COLOUR
from navgpt_lite.roads.geometry import degrees
from navgpt_lite.roads.tile import Pixels, Roads

ROUTE_COLOUR = TRUTH_COLOUR
LABEL_COLUMNS = 5
LABEL_EVERY = 12  # picture pixels, so every 12 columns and 6 rows


def thumbnail(image: Pixels, roads: Roads, route: Roads, side: int) -> Text:
    """Return a picture at most `side` columns wide and half as many rows high, with its axes."""
    height, width, _ = image.shape
    scale = side / max(width, height)
    columns, rows = max(1, round(width * scale)), max(1, round(height * scale / 2))
    picture = Image.fromarray(image).resize((columns, 2 * rows), Image.Resampling.BOX)
    # Lines are drawn after shrinking, which would otherwise blur them away.
    pen, stretch = ImageDraw.Draw(picture), np.divide(picture.size, (width, height))
    last = np.subtract(picture.size, 1)
    for lines, colour in ((roads, ROAD_COLOUR), (route, ROUTE_COLOUR)):
        small = [np.floor(line * stretch).clip(0, last) for line in lines]
        for line in small:
            pen.line(line.ravel().tolist(), colour)
    if route:
        pen.point(list(degrees(small)), NODE_COLOUR)

    starts = range(0, columns - LABEL_COLUMNS, LABEL_EVERY)
    ruler = "".join(f"{round(column / stretch[0]):<{LABEL_EVERY}}" for column in starts)
    text = Text(no_wrap=True).append(" " * LABEL_COLUMNS + ruler.rstrip(), "dim")
    pixels = np.asarray(picture).tolist()
    for row in range(0, 2 * rows, 2):
        label = "" if row % LABEL_EVERY else round(row / stretch[1])
        text.append(f"\n{label:>{LABEL_COLUMNS - 1}} ", "dim")
        for upper, lower in zip(pixels[row], pixels[row + 1], strict=True):
            style = Style.from_color(Color.from_rgb(*upper), Color.from_rgb(*lower))
            text.append("\N{UPPER HALF BLOCK}", style)
    return text

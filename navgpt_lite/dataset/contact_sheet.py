"""A page of tiles with their labels drawn, so that a misalignment shows before training."""

import numpy as np
from PIL import Image, ImageDraw

from navgpt_lite.dataset.tile_dataset import TileDataset
from navgpt_lite.roads.overlay import overlay
from navgpt_lite.roads.road import lines_of

COLUMNS = 6
ROWS = 3  # for the first split; each other split gets one
CELL_PX = 224
LABEL_PX = 16
GAP_PX = 4


def contact_sheet(dataset: TileDataset) -> Image.Image:
    cells: list[Image.Image] = []
    for name in dataset.splits:
        tiles = dataset.split(name)
        count = min(len(tiles), COLUMNS * (1 if cells else ROWS))
        for index in np.linspace(0, len(tiles) - 1, count, dtype=int).tolist():
            image = Image.fromarray(tiles.image(index)).resize((CELL_PX, CELL_PX))
            roads = lines_of(tiles.samples[index].roads)
            scaled = [road * CELL_PX / dataset.tile.size_px for road in roads]
            cell = Image.new("RGB", (CELL_PX, CELL_PX + LABEL_PX))
            cell.paste(overlay(np.asarray(image), scaled))
            label = " ".join([name, *tiles.ids[index].split()])
            ImageDraw.Draw(cell).text((2, CELL_PX + 1), label, "white")
            cells.append(cell)
    across, down = CELL_PX + GAP_PX, CELL_PX + LABEL_PX + GAP_PX
    sheet = Image.new("RGB", (across * min(len(cells), COLUMNS), down * -(-len(cells) // COLUMNS)))
    for index, cell in enumerate(cells):
        sheet.paste(cell, (index % COLUMNS * across, index // COLUMNS * down))
    return sheet

"""What a build made, and where the labelled ground went."""

from dataclasses import dataclass
from pathlib import Path

from navgpt_lite.dataset.split_counts import SplitCounts
from navgpt_lite.dataset.writer import CONTACT_SHEET
from navgpt_lite.errors import printable
from navgpt_lite.roads.label_spec import LabelSpec
from navgpt_lite.roads.tile import TileSpec


@dataclass(frozen=True)
class BuildSummary:
    out: Path
    tile: TileSpec
    labels: LabelSpec
    splits: dict[str, SplitCounts]
    ground: dict[str, float]  # each split's share of the labelled ground; the rest is in no tile

    def __str__(self) -> str:
        metres = self.tile.resolution_m
        scale = f"{metres:.3g} m a pixel" if metres else "the images' own scale"
        lines = [
            f"Built {self.out}: tiles of {self.tile.size_px} px at {scale}.",
            f"  {'split':<12}{'tiles':>8}{'empty':>8}{'roads':>10}{'images':>8}{'ground':>8}",
            *(
                f"  {name:<12}{n.tiles:>8,}{n.empty / n.tiles:>8.0%}{n.roads:>10,}"
                f"{n.images:>8,}{self.ground[name]:>8.0%}"
                for name, n in self.splits.items()
            ),
        ]
        if round(unused := 1 - sum(self.ground.values()), 2):
            lines.append(
                f"  {'in no tile':<46}{unused:>8.0%}  (spare empty ground, and the margins of "
                "no-data, labels and held-out tiles)"
            )
        for name, values in self.labels.attributes.items():
            lines.append(f"Attribute {name}: {', '.join(map(str, values))}.")
        lines += [
            "Roads that cross without a shared vertex are overpasses."
            if self.labels.overpasses
            else "The labels tell no overpasses, so the model will join roads that cross.",
            "The labels are complete."
            if self.labels.complete
            else "Training will allow for roads that the labels lack. If none, add --complete.",
            f"Check that the lines lie on the roads: {self.out / CONTACT_SHEET}",
        ]
        return printable("\n".join(lines))

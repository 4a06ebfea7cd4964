"""A whole review: its districts, and the files that are written from its decisions.

Beside the output is a folder, OUT.review, with the decisions and with labels for `build`.
"""

import asyncio
import hashlib
import os
import shutil
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import shapely
from filelock import FileLock, Timeout

import navgpt_lite
from navgpt_lite.errors import UserError
from navgpt_lite.files import replacing
from navgpt_lite.imagery.pairing import find_images, is_url
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.mapping.batch import REVIEW_SUFFIX, Job, check_names
from navgpt_lite.mapping.check import SceneLabels
from navgpt_lite.mapping.mapper import Mapper
from navgpt_lite.mapping.region import MapOptions, Region
from navgpt_lite.mapping.road_map import NOTHING_DRAWN, MapCheck, RoadMap
from navgpt_lite.review.district import District, Store
from navgpt_lite.roads.geometry import to_shapely
from navgpt_lite.roads.types import Predictor, Roads, lines_of
from navgpt_lite.terminal import command_line, counted, log
from navgpt_lite.vectors.export import SceneRoads
from navgpt_lite.vectors.formats import FORMATS, format_of, write_roads

DECISIONS, LABELS, AREA = "decisions.sqlite", "labels.geojson", "ground.geojson"
SAMPLE_PX = 256  # of imagery, by which a saved district is recognised
NOT_OURS = (
    "{} exists, and this review did not write it, or it has been edited since. It is not replaced. "
    "Rename it, or choose another name."
)
SAME_PLACE_DEGREES = 5e-6  # about half a metre


class Review(ExitStack):
    """Until it is closed, it locks the folder. Then it writes the files once more."""

    def __init__(
        self, images: list[str], out: Path, merged: Path | None, options: MapOptions
    ) -> None:
        super().__init__()
        self.out, self.merged, self._options = out, merged, options
        self._images, self._job = images, Job(find_images(images), out, merged)
        # Outputs whose names differ only in their format are one review.
        folders = [out.with_name(out.stem + one + REVIEW_SUFFIX) for one in (out.suffix, *FORMATS)]
        self.folder = next(filter(Path.is_dir, folders), folders[0])
        self.districts: list[District] = []
        self.fault = self.status = ""  # for the page to show
        self.tracing = asyncio.Lock()  # the model traces for one click at a time
        self.is_stopping = self._is_learning = False
        self._written_version = -1
        check_names([self._job], options.known)
        for path in self._job.outputs:
            if format_of(path) and path.exists() and not self.folder.exists():
                raise UserError(NOT_OURS.format(path))
        if not self.folder.exists():
            self.callback(self._remove_if_unused)
        try:
            self.enter_context(FileLock(self.folder / "lock", blocking=False))
        except Timeout:
            raise UserError(f"{self.folder} is being reviewed already. Use that page.") from None
        self.store = Store(self.folder / DECISIONS)

    def propose(self, model: Predictor) -> None:
        """Check the model and map each scene as `predict` does, unless an earlier run has."""
        if model.recipe.task == "presence":
            raise UserError(f"there are no roads to review: {NOTHING_DRAWN}")
        region = self._region = Region(model, [self._job.images], self._options)
        drawn_with = {self._key(one.scene): _fingerprint(one) for one in region.mappers}
        if self.store.rows.keys() - drawn_with:
            raise UserError(
                f"{self.folder} holds a review of other imagery, or at another scale. "
                "Give the same images and model, or another name for --out."
            )
        if self.store.drawn_with.items() - drawn_with.items():
            log.warning(
                f"The model or the known map has changed. {self.folder} keeps its proposals "
                "and your decisions; for new proposals, choose another name for --out."
            )
        self._given_model = model
        if self.store.rows:
            adapter, self.status = self.store.get(model.fingerprint, (None, ""))
            if adapter and (self.folder / adapter).exists():
                model = navgpt_lite.load_model(self.folder / adapter)
            region.remap(model, tuple(self.store.get("shift_m", (0, 0))))
        else:
            for path in self._job.outputs:  # so that an unfit format is refused before any work
                self._write_output(path, [SceneRoads(one.scene, []) for one in region.mappers])
            if check := region.check(self.out):
                self.store.put("shift_m", check.shift_m)
                self._note(check)
        for mapper, key in zip(region.mappers, drawn_with, strict=True):
            self.districts.append(district := District(mapper, self.store, key))
            if key not in self.store.rows:
                district.propose(mapper.roads().part.roads, drawn_with=drawn_with[key])
        self.write()
        self.callback(self.write)

    async def learn(self) -> None:
        """Adapt the model to the decisions so far, and replace the undecided proposals."""
        if self._is_learning:
            raise UserError("It is learning already. Press L again when that is done.")
        self._is_learning, self.status = True, "Learning from your decisions. You can go on."
        try:
            check, drawn = await asyncio.to_thread(self._adapt_and_draw)
            for district, mapper in zip(self.districts, self._region.mappers, strict=True):
                district.mapper = mapper
                district.propose_again(drawn[mapper])
            self._note(check)
        except Exception as error:
            self.status = f"Learning stopped. {error}"
            raise
        finally:
            self._is_learning = False

    def write(self) -> None:
        """Write the files if they are out of date. Deciding may go on in another thread."""
        version, outputs = self.store.version, self._job.outputs
        if version == self._written_version and all(map(Path.exists, outputs)):
            return
        parts, labels, areas = [district.accepted() for district in self.districts], [], []
        for path in outputs:
            self._write_output(path, parts)
        for district in self.districts:
            scene, area = district.scene.shifted((0, 0)), district.finished_area()  # on the imagery
            labels.append(SceneRoads(scene, district.labels()))
            areas.append(area and shapely.transform(area, scene.to_map))
        write_roads(self.folder / LABELS, labels)
        with replacing(self.folder / AREA) as draft:
            draft.write_text(shapely.to_geojson(shapely.union_all(areas).buffer(0)))
        self._written_version = version

    def summary(self, model: str) -> str:
        """Say what was saved, what is left, and how to train on it."""
        verdicts = Counter(road.verdict for one in self.districts for road in one.row_ids)
        lines = [f"{self.out} has the {counted(verdicts['accepted'], 'accepted road')}."]
        if self.merged:
            lines.append(f"{self.merged} has them and the known roads.")
        flags = Counter(flag.kind for one in self.districts for flag in one.flags(True))
        lines.append(
            f"Still flagged among them: {counted(flags['island'], 'island')} and "
            f"{counted(flags['gap'], 'gap')}. {verdicts['open']:,} left to decide."
        )
        has_labels = verdicts["accepted"] or any(one.mapper.known for one in self.districts)
        if has_labels and any(one.finished_area() for one in self.districts):
            lines += ["To train on the ground that you finished:", *self._commands(model)]
        return "\n".join(lines)

    def _remove_if_unused(self) -> None:
        """A start that failed leaves no folder, which would keep `predict` from the output."""
        if not (self.store.rows or any(map(Path.exists, self._job.outputs))):
            shutil.rmtree(self.folder, ignore_errors=True)

    def _adapt_and_draw(self) -> tuple[MapCheck, dict[Mapper, Roads]]:
        from navgpt_lite.mapping.adaptation import adapt  # imports torch

        def report(task: str, share: float) -> None:
            if self.is_stopping:
                raise UserError("The review was stopped.")
            self.status = f"{task}: {share:.0%}. You can go on."

        # An adapter has trained on roads that are now hidden, so each Learn starts afresh.
        if (model := self._given_model).recipe.head != "pointer":
            raise UserError("Only the pointer head learns here. Ctrl-C says how to train others.")
        labels = []
        for one in self.districts:  # with no known map, only finished ground tells of its roads
            lines, rejected = lines_of(one.labels()), lines_of(one.having("rejected"))
            area = one.scene.footprint if one.known.lines else one.finished_area()
            labels.append(SceneLabels(one.scene, lines, rejected, area))
        folder, recall = adapt(model, labels, self.out, partial(report, "Learning"))
        self._region.remap(navgpt_lite.load_model(folder))
        drawn = {}
        for mapper in self._region.mappers:
            task = f"Proposing on {Path(mapper.scene.name).name}"
            drawn[mapper] = mapper.roads(on_step=partial(report, task)).part.roads
        note = f"It learned from your decisions, and was saved as the MODEL {folder}"
        return MapCheck(recall=recall, adapted=folder, notes=[note]), drawn

    def _note(self, check: MapCheck) -> None:
        """Show a verdict, and keep it with its adapter for the next run with the given model."""
        adapter = check.adapted and os.path.relpath(check.adapted, self.folder)
        self.status = str(check)
        self.store.put(self._given_model.fingerprint, (adapter, self.status))
        log.info(self.status)

    def _commands(self, model: str) -> list[str]:
        accepted = [road for one in self.districts for road in one.having("accepted")]
        scene, data = self.districts[0].scene, self.folder / "tiles"
        resolution_m = scene.tile.resolution_m if scene.crs else scene.source_m
        bands = (self._options.bands or scene.tile.bands) and scene.source.bands
        flags = {
            "--roads": self.folder / LABELS,
            "--aoi": self.folder / AREA,
            "--attributes": ",".join(sorted({name for r in accepted for name in r.attributes})),
            "--tile-size": scene.tile.size_px,
            "--resolution": resolution_m,
            "--bands": ",".join(map(str, bands or ())),
            "--crs": self._options.crs,
            "--split": "train",
            "--out": data,
        }
        build = ["build", "--images", *("URL" if is_url(one) else one for one in self._images)]
        build += [str(word) for pair in flags.items() if pair[1] for word in pair]
        runs = (Path("runs", f"tuned-{number}") for number in count(1))
        output = next(run for run in runs if not run.exists())
        train = ["train", "cpu", f"data.path={data}", f"model.start_from={model}"]
        train += [f"output={output}", "train.max_minutes=1"]
        return [f"  {command_line(*words)}" for words in ([*build, "--complete"], train)]

    def _write_output(self, path: Path, parts: list[SceneRoads]) -> None:
        """Replace only a file that this review wrote, which it knows by its digest."""
        name, copy = f"digest of {os.path.relpath(path, self.folder)}", self.folder / path.name
        # An empty digest, left by format 1 or by a kill while writing, leaves it to the seal.
        saved = self.store.get(name, "" if path == self.folder.with_suffix("") else None)
        if path.exists() and saved not in ("", _digest(path)):
            raise UserError(NOT_OURS.format(path))
        if copy.is_file() and path.is_file() and _digest(copy) == _digest(path):
            path.unlink()  # format 1 kept a copy of a CSV, in place of a seal
        self.store.put(name, "")
        if len(parts) == 1 and format_of(path).is_picture:
            RoadMap(parts[0]).save(path)
        else:
            files = self._region.known_files
            write_roads(path, parts, merged=path == self.merged, files=files, reviewed=True)
        self.store.put(name, _digest(path))

    def _key(self, scene: Scene) -> str:
        """Return a digest of a scene's grid and its middle, which outlasts moving the file."""
        middle = scene.read(scene.width // 2, scene.height // 2, SAMPLE_PX, SAMPLE_PX)[0]
        grid = scene.transform[:6], scene.crs, scene.width, scene.height
        key = hashlib.sha256(repr(grid).encode() + middle.tobytes()).hexdigest()
        if key not in self.store.rows and self.store.get("from format 1") and scene.crs:
            # Some bands are now read otherwise. The grid is the same if a road is where it was.
            for old, rows in self.store.rows.items():
                for road in [one for one in rows if one.verdict == "accepted"][:1]:
                    labels = shapely.from_geojson((self.folder / LABELS).read_bytes())
                    points = shapely.points(scene.to_map(road.line))
                    if shapely.dwithin(labels, points, SAME_PLACE_DEGREES).all():
                        self.store.put(key, old)
        return self.store.get(key, key)


def _fingerprint(mapper: Mapper) -> str:
    shapes = shapely.to_wkb(to_shapely(lines_of(mapper.known or [])))
    return hashlib.sha256(b"".join([mapper.model.fingerprint.encode(), *shapes])).hexdigest()


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()

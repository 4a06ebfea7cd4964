"""Carrying out jobs. Roads are written as they are finished, and a bad image stops no other."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from navgpt_lite.errors import UserError
from navgpt_lite.geo.layout import OutsideArea
from navgpt_lite.geo.scene import Scene
from navgpt_lite.mapping.batch.chunk_queue import ChunkQueue, Order
from navgpt_lite.mapping.batch.job import Job
from navgpt_lite.mapping.batch.workers import Workers
from navgpt_lite.mapping.chunk import is_tile
from navgpt_lite.mapping.drawing import Drawing
from navgpt_lite.mapping.mapper import Mapper
from navgpt_lite.mapping.picture import Picture
from navgpt_lite.mapping.road_map import exported
from navgpt_lite.mapping.settings import Settings
from navgpt_lite.mapping.summary import Summary
from navgpt_lite.mapping.window import Window
from navgpt_lite.road_files.pixel_csv import Size, write_pixel_csv
from navgpt_lite.road_files.writing import check_output, write_roads
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.road import Lines, Road, lines_of
from navgpt_lite.terminal import log


class Run:
    """Opens every image and the known map at once, so that mistakes show before any drawing."""

    def __init__(
        self, workers: Workers, jobs: list[Job], settings: Settings, colour_by: str | None
    ) -> None:
        self.workers, self.jobs, self.colour_by = workers, jobs, colour_by
        self.faults: list[str] = []
        self._answers: list[tuple[Scene, str]] = []
        self._table: list[tuple[str, Size, Lines]] = []
        scenes = self._open(settings)
        self._known = settings.known_map(list(chain(*scenes)), any(job.merged for job in jobs))
        self._orders: list[list[Order]] = [[] for _ in jobs]
        for job, own, orders in zip(jobs, scenes, self._orders, strict=True):
            with self._noting_faults():
                orders += [self._order(job, scene) for scene in own]
        if self._known and any(self._orders):
            self._known.check_used()
        self._queue = ChunkQueue(workers, list(chain(*self._orders)))

    def answers(self) -> Iterator[tuple[Scene, str]]:
        """Write each job's files, and yield each scene with its caption or its summary."""
        for job, orders in zip(self.jobs, self._orders, strict=True):
            with self._noting_faults():
                if orders:
                    self._write(job, orders)
            yield from self._answers
            self._answers.clear()
        if self._table and (path := self.jobs[0].roads):
            write_pixel_csv(path, self._table)
            log.info(f"Wrote {path}")
        if not self.faults:
            self._queue.remove_kept()

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.faults.append(str(error))

    def _open(self, settings: Settings) -> list[list[Scene]]:
        """Return each job's scenes. One that lies outside the area has none."""
        scenes: list[list[Scene]] = []
        outside = []
        for job in self.jobs:
            try:
                scenes.append(settings.scenes(job.images, self.workers.tile, self.faults))
            except OutsideArea as error:
                scenes.append([])
                outside.append(error)
            for path in filter(None, job.overlays(len(scenes[-1]))):
                check_output(path)
        if len(outside) == len(self.jobs):
            raise outside[0]
        if outside:
            log.info(f"Left out {len(outside):,} image(s) outside --aoi.")
        return scenes

    def _order(self, job: Job, scene: Scene) -> Order:
        if not (job.outputs or is_tile(scene) or self.workers.task == "presence"):
            raise UserError(
                f"{scene.name} is larger than one tile, so it has no caption. "
                "Add --out roads.geojson, or --out FOLDER."
            )
        if scene.crs and not scene.tile.resolution_m:
            log.warning(
                f"The model does not know the scale that it was trained at, so {scene.name} is "
                f"read at its own {scene.pixel_m:.3g} m a pixel. If that differs, set "
                "tile.resolution_m in the model's navgpt_lite.json."
            )
        mapper = Mapper(self.workers, scene, self._known.on(scene) if self._known else None)
        return Order(mapper, job.kept, len(job.images) > 1)

    def _write(self, job: Job, orders: list[Order]) -> None:
        lonlat = orders[0].mapper.scene.crs is not None
        found = (
            self._roads(*pair, job) for pair in zip(orders, job.overlays(len(orders)), strict=True)
        )
        roads: Iterable[Road] = chain.from_iterable(found)
        known, unseen = list[Road](), set[int]()
        if self._known or not job.roads or job.is_table:
            roads = list(roads)
        if self._known:
            placed = [road for order in orders for road in order.mapper.known or []]
            faint = [road for order in orders for road in order.mapper.unseen]
            known, unseen = self._known.records(placed, faint, everywhere=len(self.jobs) == 1)
        for path, merged in (None if job.is_table else job.roads, False), (job.merged, True):
            if path:
                write_roads(path, roads, lonlat=lonlat, known=known, merged=merged, unseen=unseen)
                log.info(f"Wrote {path}")

    def _roads(self, order: Order, overlay: Path | None, job: Job) -> Iterator[Road]:
        """Yield a scene's roads as files hold them. Then write its overlay and note its answer."""
        mapper, scene, drawn = order.mapper, order.mapper.scene, self._drawings(order)
        if self.workers.task == "presence":
            found = Prediction([], unlocated=any(drawing.unlocated for _, drawing in drawn))
            self._answers.append((scene, write_caption(found)))
            return
        summary, picture, held = Summary(scene, mapper.known), None, []
        if overlay:
            name, skipped = self.colour_by, self.faults if order.in_mosaic else None
            values = self.workers.labels.attributes.get(name or "", ())
            picture = Picture(scene, mapper.known or [], name, values, skipped)
        for roads in mapper.network(drawn):
            summary.add(roads, placed := exported(scene, roads))
            held += roads if job.is_table or is_tile(scene) else []
            if picture:
                picture.draw(roads)
            yield from placed
        if job.is_table:
            lines = scene.to_source(lines_of(held))
            self._table.append((Path(scene.name).stem, scene.source_size, lines))
        if picture and overlay:
            picture.save(overlay)
            log.info(f"Wrote {overlay}")
        has_caption = is_tile(scene) and not (job.outputs and self._known)
        self._answers.append(
            (scene, write_caption(Prediction(held)) if has_caption else str(summary))
        )

    def _drawings(self, order: Order) -> Iterator[tuple[Window, Drawing]]:
        for window, drawing in self._queue.drawings(order):
            self.faults += drawing.faults
            yield window, drawing

"""Where a model draws: in this process, in several, or on a Dask cluster."""

import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any, Self, TypeVar

from navgpt_lite import processes
from navgpt_lite.errors import UserError
from navgpt_lite.files import expanded
from navgpt_lite.roads.types import Pixels, Prediction, Predictor, Prompt
from navgpt_lite.terminal import log

T = TypeVar("T")
Work = Callable[[Predictor], T]

RESUME = "Run the same command again: the finished chunks are kept."

_FACTS = attrgetter("tile", "windows", "labels", "fingerprint", "recipe", "manifest", "source")
_lock = threading.Lock()  # a Dask worker may have many threads, and it has one model
_loaded: dict[str, Predictor] = {}  # that model, under the name of the run that loaded it


class Workers:
    """A `Predictor` whose model is loaded once in each worker. With no executor, that is here."""

    def __init__(self, executor: Executor | None, count: int, dask_client: Any = None) -> None:
        self._executor, self._count, self._client = executor, count, dask_client

    def load(self, source: str | Path) -> Self:
        """Draw with this MODEL from now on. A Path is a new folder, which a cluster is sent."""
        self._name = str(source)
        if self._client and isinstance(source, Path):
            files = {path.name: path.read_bytes() for path in source.iterdir()}
            (self._name,) = self._client.scatter([files], broadcast=True)
        # A cluster outlives a run, and by the next one the model may have been trained further.
        self._run, self.fingerprint = uuid.uuid4().hex, ""
        loading = [self.start(_FACTS) for _ in range(self._count)]  # so that all load it at once
        self.tile, self.windows, self.labels, self.fingerprint, *facts = loading[0]()
        self.recipe, self.manifest, self.source = facts
        return self

    def start(self, work: Work[T], then: Callable[[T], T] = lambda same: same) -> Callable[[], T]:
        """Return a function that waits for `then(work(model))`. `then` runs here, at once."""
        task = partial(_with_model, load_in_worker, self._run, self.fingerprint, work)
        if not self._executor:
            return lambda: then(task(self._name))
        finished: Future[T] = Future()

        def finish(future: Future[T]) -> None:
            try:
                finished.set_result(then(future.result()))
            except (Exception, CancelledError) as error:
                finished.set_exception(error)

        self._executor.submit(task, self._name).add_done_callback(finish)
        return finished.result

    def draw(
        self, images: Iterable[Pixels], prompts: Iterable[Prompt] | None = None
    ) -> list[Prediction]:
        return self.start(methodcaller("draw", list(images), prompts and list(prompts)))()


def start(model: Predictor, work: Work[T]) -> Callable[[], T]:
    """Return a function that gives `work(model)`. Workers begin on it now, side by side."""
    return model.start(work) if isinstance(model, Workers) else partial(work, model)


@contextmanager
def open_workers(source: str, count: int, scheduler: str | None) -> Iterator[Workers]:
    if not scheduler:
        with processes.process_pool(count, RESUME) if count > 1 else nullcontext() as pool:
            yield Workers(pool, count).load(source)
        return
    try:
        from distributed import Client, KilledWorker

        client = Client(scheduler, set_as_default=False)
    except ImportError:
        raise UserError("--scheduler needs Dask: pip install 'navgpt_lite[cluster]'") from None
    except (OSError, ValueError) as error:
        raise UserError(f"no Dask scheduler answers at {scheduler} ({error}). Start one.") from None
    if (folder := expanded(source)).is_dir():
        source = str(folder.absolute())
    try:
        with client:
            if not (count := len(client.nthreads())):
                log.info(f"Waiting for a worker to join {scheduler}.")
            yield Workers(client.get_executor(pure=False), max(1, count), client).load(source)
    except (KilledWorker, CancelledError) as error:
        raise UserError(f"the cluster at {scheduler} gave up ({error}). {RESUME}") from None


def load_in_worker(source: str) -> Predictor:
    """Load a model, on the next of this machine's cards for each further worker."""
    import torch

    from navgpt_lite.adapters.adapter import load_model

    if torch.cuda.is_available():
        torch.cuda.set_device(processes.worker_number % torch.cuda.device_count())
    return load_model(source)


def _with_model(load: Callable, run: str, fingerprint: str, work: Work[T], name: Any) -> T:
    """Do `work` in a worker. `name` is a MODEL, or the files of one as a dict."""
    with _lock:
        if run not in _loaded:
            _loaded.clear()
            processes.tune_process()
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                for filename, content in name.items() if isinstance(name, dict) else ():
                    Path(folder, filename).write_bytes(content)
                _loaded[run] = load(name if isinstance(name, str) else folder)
        if fingerprint not in ("", _loaded[run].fingerprint):
            raise OSError("the workers do not all have the same model. Copy it to each again.")
        return work(_loaded[run])

"""Models by folder or Hub id: which files are fetched, and what to do when that fails."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os.path import expanduser  # pathlib's raises for a typo such as ~models/roads
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_cached_repo_tree, hf_hub_download, snapshot_download
from huggingface_hub.utils import disable_progress_bars, httpx

from navgpt_lite.errors import UserError

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # each one file, or shards and an index
MANIFEST = "navgpt_lite.json"  # makes a folder a model of ours
CONFIGS = ("config.json", "open_clip_config.json", MANIFEST)
STARTER = Path(__file__).resolve().with_name("starter")  # the adapter that ships with the package
LOG_IN = "run `hf auth login`"
FAULTS = {  # by the Hub client's error, the most specific first
    errors.HFValidationError: "is neither a folder nor a Hub id (owner/name)",
    errors.GatedRepoError: f"is gated. Accept its terms on its Hub page, then {LOG_IN}",
    errors.RepositoryNotFoundError: "is neither a folder here nor a repo on the Hub. Check the "
    f"spelling; if the repo is private, {LOG_IN}",
    errors.RevisionNotFoundError: "has no such revision. Check the part after @",
}
REFUSALS = {  # by HTTP status
    401: f"Your token is not valid. Correct HF_TOKEN, or {LOG_IN}",
    403: "Your token may not read it or may not write to it, or a proxy forbids it. Check the "
    f"owner's name and the token's permissions (for gated repos too), then {LOG_IN}",
    429: f"There were too many requests. Wait a few minutes, and {LOG_IN} for a higher limit",
}


@dataclass(frozen=True)
class Repo:
    """A local folder, or one commit of a Hub repo whose files arrive in `folder` on demand."""

    name: str
    folder: Path
    revision: str | None = None  # None: a local folder
    listing: frozenset[str] = frozenset()  # the commit's files, fetched or not

    @property
    def pinned(self) -> str:
        """A name that `open_repo` resolves to these same files, from any directory."""
        return f"{self.name}@{self.revision}" if self.revision else str(self.folder)

    @property
    def is_snapshot(self) -> bool:
        """Whether `folder` is in a Hub cache, however it was named."""
        return self.folder.match("models--*/snapshots/*")

    def stamps(self, files: Callable[[], list[Path]]) -> list[tuple[int, int]]:
        """Return the size and time of a local folder's `files`. A commit's cannot change."""
        local = [] if self.revision else files()
        return [(path.stat().st_size, path.stat().st_mtime_ns) for path in local]

    def find(self, filename: str) -> Path | None:
        """Return one of the repo's files, fetched if need be, or None if it has no such file."""
        if Path(filename).is_absolute() or ".." in Path(filename).parts:
            raise UserError(f"{self.name} refers to {filename!r}, which is outside its folder.")
        path = self.folder / filename
        if filename in self.listing and not path.is_file():
            with explaining(self.name):
                hf_hub_download(self.name, filename, revision=self.revision)
        return path if path.is_file() else None

    def file(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        raise UserError(f"{self.name} has no {filename}. Check that it is the model you meant.")

    def json(self, filename: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.file(filename).read_text(encoding="utf-8-sig")))
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(
                f"{filename} in {self.name} is damaged ({error}). Copy or download it again."
            ) from error

    def weights(self, prefixes: tuple[str, ...] = ("",)) -> list[Path]:
        """Fetch and return only the weight files that hold a tensor with one of `prefixes`."""
        for filename in WEIGHT_FILES:
            if single := self.find(filename):
                return [single]
            if self.find(index := f"{filename}.index.json"):
                shard_of = self.json(index).get("weight_map", {})
                needed = {shard for key, shard in shard_of.items() if key.startswith(prefixes)}
                return [self.file(shard) for shard in sorted(needed)]
        return [self.file(WEIGHT_FILES[0])]


def open_repo(name: str, first: tuple[str, ...] = CONFIGS) -> Repo:
    """Resolve a folder, `owner/name` or `owner/name@revision`, fetching only the files `first`."""
    if (folder := Path(expanduser(name))).is_dir():
        return Repo(name, folder.resolve())
    repo_id, _, revision = name.partition("@")
    with explaining(name), disable_progress_bars():
        snapshot = snapshot_download(repo_id, revision=revision or None, allow_patterns=[*first])
    folder, files = Path(snapshot), []
    with suppress(errors.CachedRepoTreeNotFoundError):  # offline, and another tool filled the cache
        files = get_cached_repo_tree(repo_id, revision=folder.name)
    return Repo(repo_id, folder, folder.name, frozenset(file.path for file in files))


def open_model(source: str | Path) -> Repo:
    """Resolve a MODEL. A mistyped `runs/cpu` must not become a stranger's repo of that name."""
    path = Path(expanduser(source))
    if source == STARTER.name:
        return open_repo(f"./{source}") if path.is_dir() else Repo(STARTER.name, STARTER)
    if not path.exists() and "@" not in path.name and path.parent.is_dir():
        raise UserError(
            f"there is no model at {source}. Check the path, give `{STARTER.name}` for the model "
            "that comes with the package, or end a Hub id with @main."
        )
    return open_repo(str(source))


def location(name: str) -> str:
    """Return the path or Hub id within a base model's name."""
    return name.split(":", 2)[-1] if name.startswith("open_clip:") else name


def is_local(name: str) -> bool:
    """Whether a base model's name in a recipe could mean a path on this machine."""
    path = Path(location(name))
    return path.is_absolute() or Path(expanduser(path)).exists()


def open_file(name: str) -> tuple[Repo, str]:
    """Resolve a local file, or `owner/name[@revision]/file` on the Hub, without fetching it."""
    if (path := Path(expanduser(name))).is_file():
        return open_repo(str(path.parent)), path.name
    if path.is_absolute() or len(path.parts) < 3:
        raise UserError(f"{name} is neither a file nor a file on the Hub (owner/name/file).")
    owner, repo, filename = name.split("/", 2)
    return open_repo(f"{owner}/{repo}", first=("README.md",)), filename


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turn the Hub client's errors about the repo `name` into what to do next."""
    try:
        yield
    except (
        errors.HFValidationError,
        errors.HfHubHTTPError,
        errors.LocalEntryNotFoundError,
        errors.OfflineModeIsEnabled,
        httpx.TransportError,
    ) as error:
        if fault := next((text for kind, text in FAULTS.items() if isinstance(error, kind)), None):
            raise UserError(f"{name} {fault}.") from error
        # The client tries its cache after a refusal, and then reports only that that failed too.
        for cause in (error, error.__cause__):
            if isinstance(cause, errors.HfHubHTTPError):
                status = cause.response.status_code
                advice = REFUSALS.get(status, "Run the same command again later")
                raise UserError(f"the Hub refused {name} (HTTP {status}). {advice}.") from error
        raise UserError(
            f"the Hub cannot be reached for {name}. Connect, with HF_HUB_OFFLINE unset. Offline, "
            "a model loads from a local folder, or once it has been downloaded whole."
        ) from error

"""Uploads a model to the Hub: its own files and a card, and nothing else from its folder."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import yaml
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import httpx

from navgpt_lite.adapters.adapter import PROVENANCE, Manifest, SavedModel, read_manifest
from navgpt_lite.errors import UserError
from navgpt_lite.model.digits import QUESTIONS
from navgpt_lite.model.hub import MANIFEST, explaining, is_local, location, open_repo
from navgpt_lite.recipe import BASES, ModelRecipe


def check_push(recipe: ModelRecipe | None, repo_id: str, public: bool = False) -> set[str]:
    """Raise now for what would stop a push later, and return the files that it would replace.

    `recipe` is an adapter's; a merged model needs no base and gives None.
    """
    for part in BASES if recipe else ():
        if (name := getattr(recipe, part)) and is_local(name):
            raise UserError(
                f"an adapter on the Hub must name its base models by Hub id, but model.{part} is "
                f"{name}.\n  Set it to the Hub id of the same weights, in the recipe or in the "
                f"adapter's {MANIFEST}, or run `navgpt-lite merge` and push the merged folder."
            )
    if repo_id.count("/") != 1:
        raise UserError(f"{repo_id!r} is not a Hub id. Write it as USER/NAME.")
    if not get_token():
        raise UserError("pushing needs a Hub token. Run `hf auth login`, or set HF_TOKEN.")
    with explaining(repo_id):
        HfApi().whoami()
        try:
            there = HfApi().model_info(repo_id)
        except errors.RepositoryNotFoundError:
            return set()
    if not (there.private or public):
        raise UserError(
            f"{repo_id} exists and is public. Choose another name to keep this model private, "
            "or publish it with --public (in a recipe, push.public=true)."
        )
    files = {file.rfilename for file in there.siblings or []} - {".gitattributes"}
    if MANIFEST in files:  # @main, since a folder here may have the repo's name
        return files & read_manifest(open_repo(f"{repo_id}@main")).files.keys()
    if files:
        raise UserError(f"{repo_id} holds files that are not a model of ours. Choose another name.")
    return set()


def push_model(
    source: str | Path,
    repo_id: str,
    public: bool = False,
    evaluation: dict[str, Any] | None = None,
) -> str:
    """Upload a model in one commit, and return its address.

    `evaluation` goes on the card: what `evaluate --json` prints, and the name of its "split".
    """
    saved = SavedModel.open(source)
    bases = saved.recipe if saved.manifest.kind == "adapter" else None
    earlier, manifest = check_push(bases, repo_id, public), _made_public(saved.manifest)
    changes: list[Any] = [
        *(CommitOperationAdd(name, saved.repo.file(name)) for name in manifest.files),
        CommitOperationAdd(MANIFEST, manifest.text().encode()),
        CommitOperationAdd("README.md", write_card(repo_id, manifest, evaluation).encode()),
        *(CommitOperationDelete(name) for name in sorted(earlier - manifest.files.keys())),
    ]
    api = HfApi()
    with explaining(repo_id):
        url = api.create_repo(repo_id, private=True, exist_ok=True)
        api.create_commit(repo_id, changes, commit_message=f"Upload {manifest.kind}")
        if public:
            api.update_repo_settings(repo_id, private=False)
    return str(url)


def _made_public(manifest: Manifest) -> Manifest:
    """Leave out where the user's imagery lies, and the paths of a merged model's local bases."""
    names = {part: getattr(manifest.model, part) for part in BASES if getattr(manifest.model, part)}
    local = {part: f"(local) {Path(name).name}" for part, name in names.items() if is_local(name)}
    training = {key: value for key, value in manifest.training.items() if key != PROVENANCE}
    recipe = manifest.model.model_copy(update=local)
    return manifest.model_copy(update={"model": recipe, "training": training})


def write_card(repo_id: str, manifest: Manifest, scores: dict[str, Any] | None) -> str:
    licences = _licences(manifest.model)
    stock_library = "peft" if manifest.kind == "adapter" else "transformers"
    metadata = {
        "license": manifest.license or "unknown",
        "library_name": stock_library if manifest.model.vlm else "navgpt_lite",
        "pipeline_tag": "image-text-to-text",
        "tags": ["navgpt_lite", "road-extraction", "remote-sensing"],
    }
    if licences:  # on the Hub, a "merge" is a blend of several models
        relation = "adapter" if manifest.kind == "adapter" else "finetune"
        metadata |= {"base_model": list(licences), "base_model_relation": relation}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters["code"] = lambda text: "`" + re.sub(r"[`|\s]", " ", text) + "`"
    templates.filters["yaml"] = lambda record: yaml.safe_dump(record, sort_keys=False).rstrip()
    facts = {"repo_id": repo_id, "manifest": manifest, "metadata": metadata, "scores": scores}
    facts |= {"licences": licences, "hub_id": _hub_id, "questions": QUESTIONS}
    return templates.get_template("card.md.jinja").render(facts)


def _hub_id(name: str) -> str:
    return "/".join(location(name).partition("@")[0].split("/")[:2])


def _licences(recipe: ModelRecipe) -> dict[str, str | None]:
    """Return each base model that the Hub knows, with the licence that its card declares."""
    licences = {}
    for repo_id in dict.fromkeys(map(_hub_id, (recipe.encoder, recipe.lm))):
        with suppress(errors.HFValidationError, errors.HfHubHTTPError, httpx.TransportError):
            card = HfApi().model_info(repo_id).card_data
            licences[repo_id] = str(card.license) if card and card.license else None
    return licences

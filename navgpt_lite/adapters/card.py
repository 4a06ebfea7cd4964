"""The model card that goes to the Hub with a model."""

import re
from typing import Any

import yaml

from navgpt_lite.adapters.manifest import Manifest

USAGE = """\
```bash
navgpt-lite predict {repo_id} scene.tif --out roads.geojson
navgpt-lite chat {repo_id} scene.tif
```"""

STOCK_USAGE = """\
It is also a stock BLIP-2, which answers one tile with transformers alone:

```python
from huggingface_hub import hf_hub_download
from PIL import Image
from transformers import AutoProcessor, Blip2ForConditionalGeneration

repo = "{repo_id}"
processor = AutoProcessor.from_pretrained(repo)
model = Blip2ForConditionalGeneration.from_pretrained(repo, device_map="auto")
prompt = open(hf_hub_download(repo, "prompt.txt")).read()
inputs = processor(Image.open("tile.png"), prompt, return_tensors="pt").to(model.device)
answer = model.generate(**inputs, max_new_tokens={max_tokens})[0, inputs.input_ids.shape[1] :]
print(processor.decode(answer, skip_special_tokens=True).strip())
```"""


def write_card(
    repo_id: str,
    manifest: Manifest,
    licences: dict[str, str | None],
    evaluation: dict[str, Any] | None,
) -> str:
    """Return a README. `licences` is keyed by the Hub ids of the base models."""
    recipe, tile = manifest.model, manifest.tile
    metadata = {
        "pipeline_tag": "image-text-to-text",
        "tags": ["navgpt_lite", "road-extraction", "remote-sensing"],
        **({"base_model": list(licences)} if licences else {}),
    }
    kind = "An adapter" if manifest.kind == "adapter" else "A merged model"
    scale = (
        f"{tile.resolution_m:g} m a pixel" if tile.resolution_m else "no known ground resolution"
    )
    bases = [
        f"| {role} | {_code(name)} | {_code(_licence(name, licences))} |"
        for role, name in (("Image encoder", recipe.encoder), ("Language model", recipe.lm))
    ]
    record = {"model": recipe.model_dump(mode="json"), **manifest.training}
    usage = [USAGE, *([STOCK_USAGE] if "config.json" in manifest.files else [])]
    sections = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {repo_id}",
        f"{kind} for navgpt_lite that draws the roads of aerial images, with the {recipe.head} "
        f"head. It was trained on tiles of {tile.size_px} px, at {scale}.",
        "## Usage",
        *(text.format(repo_id=repo_id, max_tokens=recipe.max_tokens) for text in usage),
        "## Scores",
        _scores(evaluation) if evaluation else "None were measured for this upload.",
        "## Base models",
        "\n".join(["| Part | Model | Licence |", "|---|---|---|", *bases]),
        "Their licences also govern the use of this model.",
        "## Training",
        # Indented, and not fenced, so that no value can end the block.
        "\n".join(f"    {line}" for line in yaml.safe_dump(record, sort_keys=False).splitlines()),
    ]
    return "\n\n".join(sections) + "\n"


def _licence(name: str, licences: dict[str, str | None]) -> str:
    return next(
        (text for repo, text in licences.items() if f"{repo}@" in f"{name}@" and text), "unknown"
    )


def _scores(evaluation: dict[str, Any]) -> str:
    rows = []
    for key, (low, high) in evaluation["intervals"].items():
        constant = evaluation["constant"].get(key)
        beside = "" if constant is None else f"{constant:.3f}"
        rows.append(f"| {key} | {evaluation[key]:.3f} | {low:.3f} to {high:.3f} | {beside} |")
    heading = f"On {evaluation['tiles']:,} tiles of the split {_code(evaluation['split'])}:\n"
    return "\n".join(
        [heading, "| | Score | 95% interval | Constant answer |", "|---|---|---|---|", *rows]
    )


def _code(text: str) -> str:
    """Return `text` as inline code, which a table cell shows as it is."""
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"

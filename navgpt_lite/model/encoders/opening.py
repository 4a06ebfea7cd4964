"""Which kind of encoder a recipe names."""

from navgpt_lite.errors import UserError
from navgpt_lite.model.encoders.encoder import Encoder
from navgpt_lite.model.hub import open_repo
from navgpt_lite.recipe import ModelRecipe


def open_encoder(recipe: ModelRecipe, size_px: int) -> Encoder:
    """Return the encoder that `recipe` names, for tiles of `size_px`."""
    # Each kind is imported only when it is used: their libraries take seconds to load.
    if recipe.encoder.startswith("open_clip:"):
        from navgpt_lite.model.encoders.clip import ClipEncoder

        return ClipEncoder.from_name(recipe)
    repo = open_repo(recipe.encoder)
    if repo.find("open_clip_config.json"):
        from navgpt_lite.model.encoders.clip import CONFIG, ClipEncoder

        return ClipEncoder(repo, recipe, repo.json(CONFIG))
    config = repo.json("config.json")
    if {"architecture", "pretrained_cfg"} <= config.keys():
        from navgpt_lite.model.encoders.timm_backbone import TimmEncoder

        return TimmEncoder(repo, recipe, size_px)
    kind = config.get("model_type")
    if kind == "blip-2":
        from navgpt_lite.model.encoders.blip2 import Blip2Encoder

        return Blip2Encoder(repo, recipe)
    from navgpt_lite.model.encoders.vit import VIT_TYPES, VitEncoder

    if kind not in VIT_TYPES:
        raise UserError(
            f"{repo.name} is a {kind} model. Set model.encoder to BLIP-2, an open_clip tower, a "
            f"timm backbone, or a model of one of these types: {', '.join(VIT_TYPES)}."
        )
    return VitEncoder(repo, recipe, size_px)

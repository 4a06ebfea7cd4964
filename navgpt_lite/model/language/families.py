"""The language models that are taken. A test holds each family to stock transformers."""

from typing import Any

from navgpt_lite.errors import UserError
from navgpt_lite.model.hub import Repo
from navgpt_lite.model.weights import read_config

# Dense models with rotary positions and plain softmax attention, by `model_type`.
FAMILIES = (
    *("cohere", "cohere2", "exaone4", "gemma", "gemma3_text", "glm", "glm4", "gpt_neox", "granite"),
    *("llama", "ministral", "mistral", "olmo", "olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen3"),
    *("smollm3", "starcoder2"),
)
UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def read_lm_config(repo: Repo, layers: int | None) -> Any:
    """Return the configuration of a model's first `layers`, or refuse it. No weights are read."""
    config: Any = read_config(repo)
    if config.model_type == "blip-2":  # as `merge` writes
        config = config.text_config
    features = "".join(f" with {name}" for name in UNSUPPORTED if getattr(config, name, None))
    if config.model_type not in FAMILIES or features:
        raise UserError(
            f"{repo.name} is a {config.model_type} model{features}. Set model.lm to a Llama-style "
            f"model, such as Vicuna, Qwen or SmolLM2. These types work: {', '.join(FAMILIES)}."
        )
    if layers is not None:
        if layers > config.num_hidden_layers:
            raise UserError(
                f"model.lm_layers is {layers}, but {repo.name} has {config.num_hidden_layers} "
                "layers. Lower it, or leave it unset to use them all."
            )
        config.num_hidden_layers = layers
        if kinds := getattr(config, "layer_types", None):
            config.layer_types = kinds[:layers]
    return config


def logit_scale(config: Any) -> float:
    """Return what a family multiplies its output layer's logits by."""
    if config.model_type == "granite":
        return 1 / config.logits_scaling
    return config.logit_scale if config.model_type.startswith("cohere") else 1

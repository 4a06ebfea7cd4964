"""What a model's folder holds: safetensors and JSON only, with LoRA in peft's own format."""

import re

from torch import Tensor, nn

from navgpt_lite.adapters.manifest import checksum
from navgpt_lite.model.encoders.encoder import Encoder
from navgpt_lite.model.hub import Repo
from navgpt_lite.model.road_model import RoadModel

HEAD, ENCODER_LORA = "head.safetensors", "encoder_lora.safetensors"
LORA, LORA_CONFIG = "adapter_model.safetensors", "adapter_config.json"
ENCODER_FOLDER, LM_FOLDER = "encoder", "lm"  # in a merged model that is not a stock BLIP-2


def tensor_files(model: RoadModel) -> dict[str, dict[str, Tensor]]:
    """Return the model's own trained tensors, under the file that holds them."""
    return {
        HEAD: model.trainable_modules().state_dict(),
        LORA: _lora(model.lm.model),
        ENCODER_LORA: {_current_name(k): v for k, v in _lora(model.tuned_encoder).items()},
    }


def base_checksums(encoder: Encoder, lm: Repo) -> dict[str, str]:
    return {"encoder": checksum(encoder.weight_files()), "lm": checksum(lm.weights())}


def _current_name(name: str) -> str:
    """Name DINOv2's attention as new transformers do, so that an adapter opens with any version."""
    name = re.sub(r"\.attention\.attention\.([qkv])\w+", r".attention.\1_proj", name)
    return name.replace(".attention.output.dense", ".attention.o_proj")


def _lora(network: nn.Module | None) -> dict[str, Tensor]:
    if not hasattr(network, "peft_config"):
        return {}
    from peft import get_peft_model_state_dict

    found = get_peft_model_state_dict(network, save_embedding_layers=False)
    return {f"base_model.model.{name}": matrix for name, matrix in found.items()}

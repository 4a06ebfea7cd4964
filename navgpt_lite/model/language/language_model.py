"""The frozen causal language model, with optional LoRA, driven by embeddings."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    Cache,
    PreTrainedConfig,
)
from transformers.utils.versions import require_version

from navgpt_lite.errors import UserError
from navgpt_lite.model import device as hardware
from navgpt_lite.model.hub import Repo, open_repo
from navgpt_lite.model.language.attention import PACKED, PreallocatedKVLayer, attention_dtype
from navgpt_lite.model.language.prompter import Prompter, Style, load_prompter
from navgpt_lite.model.weights import beyond_layers, load_pretrained, read_config
from navgpt_lite.recipe import ModelRecipe

LORA_SCALE = 2  # alpha / rank
IDLE_SHARE = 1 / 8  # of the cache's rows
MOST_CPU_PARAMETERS = 1e9  # a larger model does not fall back on the CPU unasked
BLIP2_PARTS = ("vision_model.", "qformer.", "query_tokens", "language_projection.")

# An older release, as a ready-made GPU image may hold, would ignore the cache and decode nonsense.
require_version("transformers>=5.27", "Run `pip install` on navgpt_lite again.")


class LanguageModel(nn.Module):
    """A transformers causal LM. Its only trained weights are LoRA's, in float32."""

    def __init__(self, model: Any, prompter: Prompter, repo: Repo) -> None:
        super().__init__()
        self.model, self.prompter, self.repo = model, prompter, repo
        self.config = model.config
        self.tokenizer = prompter.tokenizer
        self.stop_ids = prompter.stop_ids
        self.width: int = model.config.hidden_size
        self.context_tokens: int = model.config.max_position_embeddings

    @property
    def output_weight(self) -> Tensor:  # (vocabulary, width)
        return self.model.get_output_embeddings().weight

    @property
    def device(self) -> torch.device:
        return self.output_weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.output_weight.dtype

    @property
    def attention_dtype(self) -> torch.dtype:
        return attention_dtype(self.device, self.dtype)

    @property
    def cached_token_bytes(self) -> int:
        """About what decoding keeps for each token: a key and a value in every layer."""
        config, heads = self.config, self.config.num_attention_heads
        head_width = getattr(config, "head_dim", None) or self.width // heads
        width = head_width * getattr(config, "num_key_value_heads", heads)
        return 2 * config.num_hidden_layers * width * self.attention_dtype.itemsize

    def embed(self, ids: Tensor | list[int]) -> Tensor:
        ids = torch.as_tensor(ids, dtype=torch.long, device=self.device)
        return self.model.get_input_embeddings()(ids)

    def forward_packed(self, embeds: Tensor, lengths: list[int]) -> Tensor:
        """Return the hidden states (tokens, width) of samples laid end to end, each read alone."""
        positions = torch.cat([torch.arange(length) for length in lengths]).to(self.device)
        # With no attention mask, transformers finds the samples from where positions restart.
        return self.run(
            embeds[None], position_ids=positions[None], use_cache=False, lengths=lengths
        )[0]

    def start_decoding(self) -> "DecodeState":
        return DecodeState(self)

    def run(self, embeds: Tensor, **options: Any) -> Tensor:
        # The residual stream of a model trained in bf16 can outgrow fp16.
        embeds = embeds.to(torch.float32 if self.dtype == torch.float16 else self.dtype)
        with hardware.autocast(self.device, self.dtype):
            return self.model.base_model(inputs_embeds=embeds, **options).last_hidden_state

    def checkpoint_activations(self) -> None:
        """While training, keep only each layer's input and compute the rest twice."""
        self.model.activation_checkpointing_enable({"use_reentrant": False})


class DecodeState:
    """Decoding state for rows that advance in step, so that none is ever padded."""

    def __init__(self, lm: LanguageModel) -> None:
        layers: Any = [
            PreallocatedKVLayer(lm.attention_dtype) for _ in range(lm.config.num_hidden_layers)
        ]
        self.lm, self.cache = lm, Cache(layers)
        self.slots: Tensor | None = None  # the cache's row for each of ours; None: the same
        self.held = 0  # the cache's rows, idle ones included

    def __call__(self, embeds: Tensor) -> Tensor:
        """Read (rows, tokens, width) more, and return each row's last hidden state."""
        if self.slots is None:
            self.held, self.slots = len(embeds), torch.arange(len(embeds), device=embeds.device)
        padded = embeds.new_zeros(self.held, *embeds.shape[1:]).index_copy_(0, self.slots, embeds)
        return self.lm.run(padded, cache=self.cache, use_cache=True)[self.slots, -1]

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows. Others idle until enough have left to be worth a copy."""
        assert self.slots is not None
        self.slots = self.slots[rows.to(self.slots.device)]
        if len(rows) <= (1 - IDLE_SHARE) * self.held:
            self.cache.batch_select_indices(self.slots)
            self.slots = None


def load_language_model(
    recipe: ModelRecipe, weights: bool = True, style: Style | None = None, prompt: str | None = None
) -> LanguageModel:
    """Load the layers that `recipe` draws with. Without `weights`, shapes on the meta device."""
    repo = open_repo(recipe.lm)
    config = _first_layers(repo, recipe.lm_layers)
    _refuse_large_on_cpu(repo, config)
    prompter = load_prompter(repo, style, prompt)
    device = hardware.pick_device()
    options = {"dtype": hardware.pick_dtype(device), "attn_implementation": PACKED}
    if weights:
        if recipe.four_bit:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=options["dtype"],
            )

        def is_spare(key: str) -> bool:
            is_deeper = recipe.lm_layers is not None and beyond_layers(key, recipe.lm_layers)
            return is_deeper or key.startswith(BLIP2_PARTS)

        if repo.json("config.json")["model_type"] == "blip-2":
            options["key_mapping"] = {r"^language_model\.": ""}

        model = load_pretrained(
            AutoModelForCausalLM, repo, is_spare, config=config, device_map=device, **options
        )
    else:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False, **options)
        model.requires_grad_(False)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Else bitsandbytes repacks the layer on its first use in eval mode, and no
            # gradient passes through it again.
            module.support_avx512bf16_for_cpu = False
    if recipe.lora_rank and config.num_hidden_layers:
        attach_lora(model, recipe.lora_rank)
    return LanguageModel(model, prompter, repo).eval()


def _refuse_large_on_cpu(repo: Repo, config: Any) -> None:
    parameters = 12 * config.num_hidden_layers * config.hidden_size**2  # roughly
    if parameters > MOST_CPU_PARAMETERS and (fault := hardware.unusable_card()):
        raise UserError(
            f"{fault} {repo.name} is very slow on a CPU; to run it there all the same, set "
            f"{hardware.DEVICE_VARIABLE}=cpu."
        )


def _first_layers(repo: Repo, layers: int | None) -> PreTrainedConfig:
    config = read_config(repo)
    if config.model_type == "blip-2":  # as `merge` writes
        config = config.text_config
    kinds = getattr(config, "layer_types", None) or []
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or not (
        hasattr(config, "rope_parameters") and set(kinds) <= {"full_attention", "sliding_attention"}
    ):
        raise UserError(
            f"{repo.name} is a {config.model_type} model. "
            "Set model.lm to a Llama-style causal language model, such as Vicuna, Qwen or SmolLM2."
        )
    if layers is not None:
        if layers > config.num_hidden_layers:
            raise UserError(
                f"model.lm_layers is {layers}, but {repo.name} has {config.num_hidden_layers} "
                "layers. Lower it, or leave it unset to use them all."
            )
        config.num_hidden_layers = layers
        if kinds:
            config.layer_types = kinds[:layers]
    return config


def attach_lora(model: nn.Module, rank: int, targets: str | list[str] = "all-linear") -> None:
    """Wrap the layers that `targets` names, and freeze all else. LoRA is in float32."""
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=rank, lora_alpha=LORA_SCALE * rank, target_modules=targets)
    layer: Any
    for layer in inject_adapter_in_model(config, model).modules():
        if hasattr(layer, "lora_A"):
            layer.lora_A.float()
            layer.lora_B.float()
            layer.cast_input_dtype_enabled = False  # autocast would only cast it back

"""The frozen causal language model: its prompt format, its pass over embeddings, and LoRA."""

import re
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
import torch
from more_itertools import interleave
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from navgpt_lite.errors import UserError
from navgpt_lite.model import attention
from navgpt_lite.model import device as hardware
from navgpt_lite.model.hub import Repo, open_repo
from navgpt_lite.model.weights import beyond_layers, load_pretrained, read_config
from navgpt_lite.recipe import ModelRecipe

# Dense models with rotary positions and plain softmax attention, by `model_type`.
FAMILIES = (
    *("cohere", "cohere2", "exaone4", "gemma", "gemma3_text", "glm", "glm4", "gpt_neox", "granite"),
    *("llama", "ministral", "mistral", "olmo", "olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen3"),
    *("smollm3", "starcoder2"),
)
UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
LIGER_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")  # with Llama's norm and MLP
BLIP2_PARTS = ("vision_model.", "qformer.", "query_tokens", "language_projection.")
LORA_SCALE = 2  # alpha / rank
MAX_CPU_PARAMETERS = 1e9  # a larger model does not fall back on the CPU unasked

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # any one will do
TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")

# The system lines that each Vicuna was tuned with; they must match to the letter.
VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
VICUNA_V0_SYSTEM = (
    "A chat between a curious human and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the human's questions."
)
VICUNA_V0_NAME = re.compile(r"^vision-cair/vicuna|vicuna[^/]*v0[^/]*/?$", re.IGNORECASE)
# Put before a chat template, this stops its clock, at the date that Llama's fall back on.
STOPPED_CLOCK = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}\n"

Style = Literal["template", "vicuna", "vicuna_v0"]
OutputLayer = Callable[[Tensor], Tensor]  # from hidden states to their logits


class Prompter:
    """Asks a question in one model's format, and with a `processor`, about an image."""

    def __init__(
        self, repo: Repo, style: Style | None, recorded: str | None, processor: Any = None
    ) -> None:
        """`style` and `recorded` are the format and the prompt that an adapter was trained with."""
        self.repo, self.recorded, self.processor = repo, recorded, processor
        if not any(repo.find(filename) for filename in TOKENIZER_FILES):
            raise UserError(f"{repo.name} has no tokenizer. Check that it is a language model.")
        for filename in (*TOKENIZER_EXTRAS, "merges.txt", "chat_template.jinja"):
            repo.find(filename)
        vicuna: Style = "vicuna_v0" if VICUNA_V0_NAME.search(repo.name) else "vicuna"
        self.style: Style = style or ("template" if self.tokenizer.chat_template else vicuna)

    @cached_property
    def tokenizer(self) -> Any:
        """Read on first use, since the pointer head needs none to draw."""
        if self.processor:
            return self.processor.tokenizer
        name = self.repo.name
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.repo.folder, trust_remote_code=False)
        except Exception as error:  # tokenizers raises a bare Exception for a damaged file
            raise UserError(
                f"the tokenizer of {name} cannot be read ({error}). Copy or download it again."
            ) from error
        if tokenizer.eos_token_id is None:
            raise UserError(f"{name} has no end token. Set eos_token in tokenizer_config.json.")
        return tokenizer

    def text(self, question: str) -> str:
        """Return the prompt, which is the same on every day."""
        if self.recorded:
            return self.recorded
        if self.style == "template":
            return self.render(question)
        if self.style == "vicuna":
            return f"{VICUNA_SYSTEM} USER: {question} ASSISTANT:"
        return f"{VICUNA_V0_SYSTEM}###Human: {question}###Assistant:"

    def encode(self, text: str) -> list[int]:
        # A template writes its own BOS.
        return self.tokenizer.encode(text, add_special_tokens=self.style != "template")

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer, by the tokenizer. The first is the one to teach."""
        # Some templates close a turn with a token of their own, such as <end_of_turn>.
        turns = self.render("?", "\0", "?") if self.style == "template" else ""
        first = self.tokenizer.encode(turns.partition("\0")[2].lstrip(), add_special_tokens=False)
        closing = [token for token in first[:1] if token in self.tokenizer.added_tokens_decoder]
        return list(dict.fromkeys([*closing, self.tokenizer.eos_token_id]))

    def render(self, *turns: str) -> str:
        roles = ("user", "assistant")
        messages: list[Any] = [{"role": roles[i % 2], "content": t} for i, t in enumerate(turns)]
        if self.processor:
            for message in messages:
                message["content"] = [{"type": "text", "text": message["content"]}]
            messages[0]["content"].insert(0, {"type": "image"})
        owner = self.processor or self.tokenizer
        template = owner.chat_template
        template = STOPPED_CLOCK + (template if isinstance(template, str) else template["default"])
        return owner.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )


class LanguageModel(nn.Module):
    """A transformers causal LM. Its only trained weights are LoRA's, in float32."""

    def __init__(self, model: Any, prompter: Prompter) -> None:
        super().__init__()
        self.model, self.prompter, self.repo = model, prompter, prompter.repo
        self.config = model.config.get_text_config()
        self.width: int = self.config.hidden_size
        self.context_tokens: int = getattr(self.config, "max_position_embeddings", sys.maxsize)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.get_output_embeddings().weight.dtype
        self.attention_dtype = attention.attention_dtype(self.device, self.dtype)

    @property
    def tokenizer(self) -> Any:
        return self.prompter.tokenizer

    @property
    def cached_token_bytes(self) -> int:
        """About what decoding keeps for each token: a key and a value in every layer."""
        config, heads = self.config, self.config.num_attention_heads
        head_width = getattr(config, "head_dim", None) or self.width // heads
        width = head_width * getattr(config, "num_key_value_heads", heads)
        return 2 * config.num_hidden_layers * width * self.attention_dtype.itemsize

    def embed(self, ids: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return self.model.get_input_embeddings()(hardware.upload(np.array(ids, int), self.device))

    def output_layer(self, ids: Tensor | None = None) -> OutputLayer:
        """Return what gives the logits of hidden states: all, or in float32 those of `ids`."""
        layer, family = self.model.get_output_embeddings(), self.config.model_type
        scale = 1 / self.config.logits_scaling if family == "granite" else 1
        scale *= self.config.logit_scale if family.startswith("cohere") else 1
        weight, bias = layer.weight, layer.bias
        if ids is not None:
            weight, bias = weight[ids].float(), None if bias is None else bias[ids].float()

        def logits(hidden: Tensor) -> Tensor:
            with torch.autocast(self.device.type, enabled=False):
                unscaled = functional.linear(hidden.to(weight.dtype), weight, bias)
            return unscaled if scale == 1 else unscaled * scale

        return logits

    def forward_packed(self, embeds: Tensor, lengths: Sequence[int]) -> Tensor:
        """Return the hidden states (tokens, width) of samples laid end to end, each read alone."""
        positions = hardware.upload(np.concatenate(list(map(np.arange, lengths))), self.device)
        attend = attention.plain_packing(lengths)
        if hardware.has_flash_attention(self.device) and self.dtype != torch.float32:
            attend = attention.flash_packing(lengths, self.device)
        return self._run(embeds[None], positions, attend).squeeze(0)

    def forward_answers(self, prefixes: Tensor, tokens: Tensor, counts: list[int]) -> Tensor:
        """Return the hidden state at each of `tokens` (sum of counts, width).

        Each sample is a row of `prefixes` (samples, length, width), and then its count of tokens.
        """
        embeds, length = torch.cat([*interleave(prefixes, tokens.split(counts))]), prefixes.shape[1]
        hidden = self.forward_packed(embeds, [length + count for count in counts])
        is_answer = np.concatenate([np.arange(length + count) >= length for count in counts])
        return hidden.index_select(0, hardware.upload(np.flatnonzero(is_answer), self.device))

    def start_decoding(self) -> attention.DecodeState:
        return attention.DecodeState(self._run)

    def checkpoint_activations(self, above_tokens: int = 0) -> None:
        """In a pass of more tokens, keep only each layer's input and compute the rest twice."""

        def checkpointed(forward: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled() and hidden.shape[:2].numel() > above_tokens:
                return checkpoint(partial(forward, **kwargs), hidden, *args, use_reentrant=False)
            return forward(hidden, *args, **kwargs)

        for layer in self.model.get_decoder().layers:
            layer.forward = partial(checkpointed, layer.forward)

    def lora_layers(self) -> dict[str, nn.Module]:
        """Return the layers that take LoRA: the linear ones in the decoder's blocks."""
        inside = set(self.model.get_decoder().layers.modules())
        layers = self.model.named_modules()
        return {name: one for name, one in layers if one in inside and isinstance(one, nn.Linear)}

    def _run(self, embeds: Tensor, positions: Tensor, attend: attention.Attend) -> Tensor:
        # The residual stream of a model trained in bf16 can outgrow fp16.
        embeds = embeds.to(torch.float32 if self.dtype == torch.float16 else self.dtype)
        with hardware.autocast(self.device, self.dtype):
            return self.model.base_model(
                inputs_embeds=embeds, position_ids=positions[None], use_cache=False, attend=attend
            ).last_hidden_state


def load_language_model(
    recipe: ModelRecipe, weights: bool = True, style: Style | None = None, prompt: str | None = None
) -> LanguageModel:
    """Load the layers that `recipe` draws with. Without `weights`, shapes on the meta device."""
    repo = open_repo(recipe.lm)
    config = _read_lm_config(repo, recipe.lm_layers)
    prompter = Prompter(repo, style, prompt)

    def is_unused(key: str) -> bool:
        is_deeper = recipe.lm_layers is not None and beyond_layers(key, recipe.lm_layers)
        return is_deeper or key.startswith(BLIP2_PARTS)

    options: dict[str, Any] = {"attn_implementation": attention.ATTENTION}
    if weights and repo.json("config.json")["model_type"] == "blip-2":
        options["key_mapping"] = {r"^language_model\.": ""}
    model = load_frozen(
        AutoModelForCausalLM, repo, config, weights, recipe.four_bit, is_unused, **options
    )
    lm = LanguageModel(model, prompter)
    if recipe.lora_rank and config.num_hidden_layers:
        attach_lora(model, recipe.lora_rank, list(lm.lora_layers()))
    return lm.eval()


def load_frozen(
    auto_class: Any,
    repo: Repo,
    config: Any,
    weights: bool = True,
    four_bit: bool = False,
    is_unused: Callable[[str], bool] = lambda key: False,
    unquantized: list[str] | None = None,
    **options: Any,
) -> Any:
    """Return a transformers model on the device or, without `weights`, on the meta device."""
    device, text = hardware.pick_device(), config.get_text_config()
    parameters = 12 * text.num_hidden_layers * text.hidden_size**2  # roughly
    if parameters > MAX_CPU_PARAMETERS and (fault := hardware.unusable_card()):
        raise UserError(
            f"{fault} {repo.name} is very slow on a CPU; to run it there all the same, set "
            f"{hardware.DEVICE_VARIABLE}=cpu."
        )
    options |= {"config": config, "dtype": hardware.pick_dtype(device)}
    if not weights:
        with torch.device("meta"):
            return auto_class.from_config(trust_remote_code=False, **options).requires_grad_(False)
    if four_bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=options["dtype"],
            llm_int8_skip_modules=unquantized,
        )
    model = load_pretrained(auto_class, repo, is_unused, device_map=device, **options)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Else bitsandbytes repacks the layer on its first use in eval mode, and no
            # gradient passes through it again.
            module.support_avx512bf16_for_cpu = False
    use_liger(model.get_decoder(), device)
    return model


def _read_lm_config(repo: Repo, layers: int | None) -> Any:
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


def use_liger(decoder: Any, device: torch.device) -> bool:
    """Fuse a decoder's layers if Liger is installed and fits. Return whether it did."""
    fits = decoder.config.model_type in LIGER_FAMILIES and decoder.config.hidden_act == "silu"
    if not (fits and hardware.is_ampere_or_later(device) and find_spec("liger_kernel")):
        return False
    from liger_kernel.transformers.functional import liger_rms_norm, liger_swiglu

    def normed(norm: Any, hidden: Tensor) -> Tensor:
        return liger_rms_norm(hidden, norm.weight, norm.variance_epsilon, in_place=False)

    def gated(mlp: Any, hidden: Tensor) -> Tensor:
        return mlp.down_proj(liger_swiglu(mlp.gate_proj(hidden), mlp.up_proj(hidden)))

    for layer in decoder.base_model.layers:
        layer.mlp.forward = partial(gated, layer.mlp)
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.forward = partial(normed, norm)
    return True


def attach_lora(
    model: nn.Module, rank: int, targets: str | list[str] = "all-linear", scale: int = LORA_SCALE
) -> None:
    """Wrap the layers that `targets` names, and freeze all else. LoRA is in float32."""
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=rank, lora_alpha=scale * rank, target_modules=targets)
    layer: Any
    for layer in inject_adapter_in_model(config, model).modules():
        if hasattr(layer, "lora_A"):
            layer.lora_A.float()
            layer.lora_B.float()
            layer.cast_input_dtype_enabled = False  # autocast would only cast it back

"""A whole vision-language model as the frozen stack, run by its own processor and forward pass.

Such a model is a vision tower, a projection and a decoder. The features that are cached are the
projection's inputs. To train on them, the model is shown a blank tile with the tower's layers
skipped, and the projection is given the features in place of what the tower passed on. So
positions, masks and logits are all the family's own, and a new family needs no code here.
"""

import hashlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from more_itertools import map_reduce
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.hooks import RemovableHandle

from navgpt_lite.errors import UserError
from navgpt_lite.model import device as hardware
from navgpt_lite.model.digits import ANCHOR, CaptionExample, CaptionHead, CaptionWriter, token_loss
from navgpt_lite.model.encoders.encoder import Encoder, Preprocessing
from navgpt_lite.model.head import Features, FeatureShape
from navgpt_lite.model.hub import MANIFEST, open_repo
from navgpt_lite.model.lm import (
    FAMILIES,
    LanguageModel,
    OutputLayer,
    Prompter,
    attach_lora,
    load_frozen,
)
from navgpt_lite.model.weights import read_config
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.types import Prediction

# What transformers' families call their projection. Some have several, one for each depth.
PROJECTION = re.compile(r"(projector|connector|merger|aligner|embed_vision)((s|_list)\.\d+)?$")
PROCESSOR_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
# Samples within this ratio of length are padded to one batch. A card gains more by larger ones.
LENGTH_RATIO = {"cpu": 1.15, "mps": 1.5, "cuda": 2}
AUTO_CLASS = transformers.AutoModelForImageTextToText
CPU_ATTENTION = "navgpt_lite_cpu"  # an `attn_implementation`, with the masks of sdpa


class VisionLanguageModel(LanguageModel):
    """A stock `model` and its `processor`."""

    def __init__(self, model: Any, prompter: Prompter) -> None:
        super().__init__(model, prompter)
        self.processor = prompter.processor
        self.projections: dict[str, nn.Module] = {}
        for name, module in model.named_modules():
            is_inner = name.startswith(tuple(f"{outer}." for outer in self.projections))
            if PROJECTION.search(name) and not is_inner and "audio" not in name:
                self.projections[name] = module

    def with_weights(self, four_bit: bool = False) -> "VisionLanguageModel":
        """Return the same model, loaded. Only its decoder is ever quantized."""
        plain = [self.model.get_encoder("image"), self.model.get_output_embeddings()]
        names = [name for name, module in self.model.named_modules() if module in plain]
        options: dict[str, Any] = {"four_bit": four_bit, "unquantized": [*names, *self.projections]}
        model = load_frozen(AUTO_CLASS, self.repo, self.model.config, **options)
        is_slow = model.device.type == "cpu" and self.dtype == torch.bfloat16
        if is_slow and self.config.model_type in FAMILIES:
            model.set_attn_implementation(CPU_ATTENTION)
        return VisionLanguageModel(model, self.prompter).eval()

    def make_trainable(self, lora_rank: int) -> None:
        """Train the projection, in float32, and LoRA on the decoder."""
        if lora_rank:
            attach_lora(self.model, lora_rank, list(self.lora_layers()))
        self._untuned = {name: w.clone() for name, w in self.projection_weights().items()}
        for module in self.projections.values():
            module.float().requires_grad_(True)
            _change_inputs(module, Tensor.float)

    def projection_weights(self) -> dict[str, Tensor]:
        parts = (part.state_dict(prefix=f"{name}.") for name, part in self.projections.items())
        return {name: weight for part in parts for name, weight in part.items()}

    @contextmanager
    def untuned(self) -> Iterator[None]:
        """Answer as the base model does, without the adapter."""
        if self.repo.find(MANIFEST):
            raise UserError("a merged model has no base model left to ask. Give its adapter.")
        tuned = {name: weight.clone() for name, weight in self.projection_weights().items()}
        adapted: list[Any] = [layer for layer in self.modules() if hasattr(layer, "lora_A")]
        with ExitStack() as undo:
            undo.callback(self.model.load_state_dict, tuned, strict=False)
            self.model.load_state_dict(self._untuned, strict=False)
            for layer in adapted:
                undo.callback(layer.enable_adapters, True)
                layer.enable_adapters(False)
            yield

    def inputs(self, prompt: str, images: NDArray[np.uint8]) -> dict[str, Tensor]:
        """Return the model's inputs for the same prompt about each image."""
        has_bos = bool(self.tokenizer.bos_token) and prompt.startswith(self.tokenizer.bos_token)
        given = {"text": [prompt] * len(images), "images": [[Image.fromarray(i)] for i in images]}
        inputs = self.processor(**given, add_special_tokens=not has_bos, return_tensors="pt")
        return dict(inputs.to(self.dtype))

    def on_device(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: hardware.upload(value, self.device) for name, value in inputs.items()}

    def forward_hidden(self, inputs: dict[str, Tensor]) -> tuple[Tensor, OutputLayer]:
        """Return the last hidden states, and what gives the logits of any of them.

        That is the rest of the family's own forward pass, which may scale or cap the logits.
        """
        output = self.model.base_model(**inputs, use_cache=False)

        def logits(hidden: Tensor) -> Tensor:
            output.last_hidden_state = hidden[None]
            with patch.object(self.model.base_model, "forward", lambda *_, **__: output):
                return self.model(**inputs).logits.squeeze(0)

        return output.last_hidden_state, logits

    @contextmanager
    def skipping(self, *parts: nn.Module, shown: Tensor | None = None) -> Iterator[list[Tensor]]:
        """Skip the layers of `parts`, and yield a list that gathers the projections' inputs.

        The projections take `shown`, which has a row for each tile, in place of those inputs.
        """
        seen: list[Tensor] = []

        def intercept(features: Tensor) -> Tensor:
            seen.append(features)
            if shown is None:
                return features
            sizes = [one.numel() // len(shown) for one in seen]
            return shown[:, sum(sizes[:-1]) : sum(sizes)].reshape_as(features)

        def pass_on(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
            return hidden_states

        with ExitStack() as undo:
            for module in self.projections.values():
                undo.enter_context(_change_inputs(module, intercept))
            for layer in chain(*(part.modules() for part in parts)):
                if isinstance(layer, transformers.GradientCheckpointingLayer):
                    undo.enter_context(patch.object(layer, "forward", pass_on))
            yield seen


def load_vlm(name: str, weights: bool = True, prompt: str | None = None) -> VisionLanguageModel:
    """Load an image-text model by folder or Hub id. Without `weights`, on the meta device."""
    repo = open_repo(name, PROCESSOR_FILES)
    config = read_config(repo)
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not reads_images or config.is_encoder_decoder:
        raise UserError(f"{name} does not read images. Choose an image-text-to-text model.")
    try:
        # A tile is small. Split into parts, it would cost many times as much and show no more.
        processor = transformers.AutoProcessor.from_pretrained(
            repo.folder, do_image_splitting=False, trust_remote_code=False
        )
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        raise UserError(f"the processor of {name} cannot be loaded: {error}") from error
    if not (hasattr(processor, "image_processor") and processor.chat_template):
        raise UserError(f"{name} has no chat template. Choose a model that is tuned to converse.")
    images = processor.image_processor
    if getattr(images, "do_center_crop", False) and images.size.get("shortest_edge"):
        # Resized to just the crop, a square tile is seen whole, and so are all its coordinates.
        images.size = type(images.size)(shortest_edge=images.crop_size["height"])
    model = load_frozen(AUTO_CLASS, repo, config, weights=False)
    vlm = VisionLanguageModel(model, Prompter(repo, "template", prompt, processor)).eval()
    return vlm.with_weights() if weights else vlm


def _attend_by_head(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """In bfloat16 on a CPU, plain products that fit its cache are twice as fast as sdpa."""
    mask, (rows, heads, new, width), total = attention_mask, query.shape, key.shape[2]
    if (is_causal := options.get("is_causal")) is None:
        is_causal = getattr(module, "is_causal", True)
    if mask is None and new > 1 and is_causal:
        mask = torch.ones(new, total, dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, torch.finfo(query.dtype).min).to(query.dtype)
    # Heads that share their keys go as more tokens of one head.
    queries = (query * (options.get("scaling") or width**-0.5)).unflatten(1, (key.shape[1], -1))
    outputs = []
    for group, keys, values in zip(queries.unbind(1), key.unbind(1), value.unbind(1), strict=True):
        scores = (group.flatten(1, 2) @ keys.mT).view(rows, -1, new, total)
        outputs.append(
            (scores if mask is None else scores + mask).softmax(3).flatten(1, 2) @ values
        )
    return torch.cat(outputs, 1).view(rows, heads, new, -1).transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(CPU_ATTENTION, _attend_by_head)
transformers.AttentionMaskInterface.register(CPU_ATTENTION, transformers.masking_utils.sdpa_mask)


def _change_inputs(module: nn.Module, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """Pass the features that a module is given through `change`, before any earlier change."""

    def one(value: Any) -> Any:
        return change(value) if torch.is_tensor(value) and value.is_floating_point() else value

    def hook(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return tuple(map(one, args)), {name: one(value) for name, value in kwargs.items()}

    return module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)


class VlmEncoder(Encoder):
    """The vision tower. A tile's "patches" are all the projection's inputs, in one row."""

    def __init__(self, lm: VisionLanguageModel, recipe: ModelRecipe, size_px: int) -> None:
        super().__init__(lm.repo, recipe, depth=1)
        self.lm, self.four_bit, self.prompt = lm, recipe.four_bit, lm.prompter.text("?")
        self.preprocessing = Preprocessing(size_px, (0, 0, 0), (1, 1, 1))  # the processor does it
        try:
            self.shape = FeatureShape(1, self._rehearse(size_px))
        except Exception as error:  # raised by the family's own code, so of any type
            raise UserError(
                f"{lm.repo.name} cannot be trained on cached features ({error}). Set model.vlm "
                "to a model such as Qwen-VL, Gemma 3, LLaVA or SmolVLM."
            ) from error

    def _rehearse(self, size_px: int) -> int:
        """Run the model as training will, with zeros for weights. Return the size of a row."""
        model = self.lm.model
        tower, decoder = model.get_encoder("image"), model.get_decoder()
        is_apart = tower not in decoder.modules() and decoder not in tower.modules()
        has_parts = self.lm.projections and model.base_model is not model
        if not (has_parts and is_apart and hasattr(decoder, "layers")):
            raise ValueError("it is not a vision tower, a projection and a decoder")

        # Each is a view of one number, so a model of any size takes no memory.
        tensors = chain(model.base_model.named_parameters(), model.base_model.named_buffers())
        zeros = {name: torch.zeros((), dtype=t.dtype).expand(t.shape) for name, t in tensors}
        inputs = self.lm.inputs(self.prompt, _blank_tile(size_px)) | {"use_cache": False}
        with self.lm.skipping(tower, decoder) as seen:
            torch.func.functional_call(model.base_model, zeros, kwargs=inputs)
        return sum(features.numel() for features in seen)

    @property
    def fingerprint(self) -> str:
        settings = self.lm.processor.image_processor.to_json_string()
        return hashlib.sha256((super().fingerprint + settings).encode()).hexdigest()

    def load(self, weights: bool = True) -> nn.Module:
        if not weights:
            return self.lm.model.get_encoder("image")
        return self.lm.with_weights(self.four_bit) if self.lm.device.type == "meta" else self.lm

    def encode(self, pixels: Tensor, feature_names: Sequence[str], resize: bool = True) -> Features:
        # On a CPU, one tile's activations fit the cache. A batch of them is twice as slow.
        batches = pixels.split(1 if self.device.type == "cpu" else len(pixels))
        parts = [self._encode(self.network, batch, feature_names) for batch in batches]
        return {"patches": torch.cat([part["patches"] for part in parts])}

    def _encode(self, network: Any, pixels: Tensor, feature_names: Sequence[str]) -> Features:
        inputs = network.on_device(network.inputs(self.prompt, pixels.numpy()))
        with network.skipping(network.model.get_decoder()) as seen:
            network.model.base_model(**inputs, use_cache=False)
        rows = [features.reshape(len(pixels), -1) for features in seen]
        # This fails if the tower's layers change the size that the rehearsal found.
        patches = torch.cat(rows, dim=1).view(len(pixels), self.shape.width)
        return {"patches": patches.to(self.dtype)}


class VlmHead(CaptionHead):
    """Has no weights of its own: it teaches the captions to the model's projection and LoRA."""

    feature_names = ("patches",)

    def __init__(self, recipe: ModelRecipe, lm: VisionLanguageModel, size_px: int) -> None:
        # Some templates put a space between the prompt and the answer.
        space = lm.prompter.render("?", "\0").partition("\0")[0]
        space = space.removeprefix(lm.prompter.render("?"))
        super().__init__(recipe, lm, size_px, lead=ANCHOR + (space if space.isspace() else ""))
        self.blank = lm.inputs(self.prompt_text, _blank_tile(size_px))
        self.prefix_tokens = self.blank["input_ids"].shape[1]
        lm.make_trainable(recipe.lora_rank)

    def loss(self, lm: Any, features: Features, examples: Sequence[CaptionExample]) -> Tensor:
        lengths = [self.prefix_tokens + example.tokens for example in examples]

        def length_group(row: int) -> int:
            return int(math.log(max(lengths) / lengths[row], LENGTH_RATIO[lm.device.type]))

        losses = []
        for rows in map_reduce(range(len(examples)), length_group).values():
            answers = [torch.tensor(examples[row].answer) for row in rows]
            # Padding comes last, so it needs no mask. The stop token is never read.
            written = pad_sequence(answers, batch_first=True, padding_value=self.stop)[:, :-1]
            patches = features["patches"][hardware.upload(np.array(rows), lm.device)]
            with self._showing(lm, patches, written) as inputs:
                states, output_layer = lm.forward_hidden(inputs)
            # The prompt's last token predicts the answer's first.
            states = states[:, self.prefix_tokens - 1 :]
            hidden = torch.cat([own[: len(one)] for own, one in zip(states, answers, strict=True)])
            targets = hardware.upload(torch.cat(answers), lm.device)
            losses.append(token_loss(output_layer, lm.config.vocab_size, hidden, targets))
        return torch.stack(losses).sum()

    @torch.no_grad()
    def decode(self, lm: Any, features: Features, max_tokens: int) -> list[Prediction]:
        writers = [CaptionWriter(self.grammar, max_tokens) for _ in features["patches"]]

        def follow_grammar(ids: Tensor, scores: Tensor) -> Tensor:
            place, chosen = ids.shape[1] - self.prefix_tokens, []
            for writer, row in zip(writers, scores.cpu().numpy(), strict=True):
                if writer.allowed and len(writer.tokens) == place:
                    writer.choose(row[writer.allowed])
                chosen.append([writer.tokens[place] if writer.allowed else self.stop])
            return scores.scatter(1, ids.new_tensor(chosen), torch.inf)

        nothing = torch.zeros(len(writers), 0, dtype=torch.long)
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
        stops = {"eos_token_id": self.stop, "pad_token_id": self.stop, "max_new_tokens": max_tokens}
        with self._showing(lm, features["patches"], nothing) as inputs:
            lm.model.generate(**inputs, **greedy, **stops, logits_processor=[follow_grammar])
        return [writer.prediction() for writer in writers]

    @contextmanager
    def _showing(self, lm: Any, patches: Tensor, written: Tensor) -> Iterator[dict[str, Tensor]]:
        """Yield inputs of the prompt and then `written`, in which the model sees `patches`."""
        inputs = {name: torch.cat([value] * len(patches)) for name, value in self.blank.items()}
        for name, value in inputs.items():
            if value.shape[1:2] == (self.prefix_tokens,) and not value.is_floating_point():
                # Masks and token types go on as they are for the prompt's last token.
                more = value[:, -1:].repeat_interleave(written.shape[1], dim=1)
                inputs[name] = torch.cat([value, written if name == "input_ids" else more], 1)
        with lm.skipping(lm.model.get_encoder("image"), shown=patches):
            yield lm.on_device(inputs)


def _blank_tile(size_px: int) -> NDArray[np.uint8]:
    return np.full((1, size_px, size_px, 3), 255, np.uint8)

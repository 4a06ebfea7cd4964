import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from navgpt_lite.errors import UserError
from navgpt_lite.model import attention
from navgpt_lite.model.digits import token_loss
from navgpt_lite.model.lm import FAMILIES, load_language_model
from navgpt_lite.recipe import ModelRecipe

pytestmark = pytest.mark.usefixtures("float32")

SIZES = {
    **{"vocab_size": 512, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0},
}
WINDOW = {"sliding_window": 3}
ONE_WINDOW = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
QUIRKS = {  # what sets a family apart, and is off by default
    **dict.fromkeys(["mistral", "phi3", "starcoder2"], WINDOW),
    **dict.fromkeys(["cohere2", "exaone4", "gemma3_text", "ministral", "olmo3"], ONE_WINDOW),
    **dict.fromkeys(["qwen2", "qwen3"], ONE_WINDOW | {"use_sliding_window": True}),
    "smollm3": ONE_WINDOW | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
    "granite": {"logits_scaling": 8.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.2},
    "olmo": {"clip_qkv": 0.5},
}
LENGTHS = [5, 1, 7, 2]


def write(family, tiny, folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **QUIRKS.get(family, {}))
    stock = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in stock.requires_grad_(False).parameters():
        weight.add_(torch.randn_like(weight) / 8)  # so that biases count
    stock.save_pretrained(folder)
    for path in Path(tiny.vicuna).glob("tokenizer*"):
        shutil.copy(path, folder)
    return stock


def load(name, **settings):
    return load_language_model(ModelRecipe(lm=str(name), four_bit=False, **settings))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_loss_gradient_and_decoding_are_stock_transformers(tiny, tmp_path, family):
    stock, lm = write(family, tiny, tmp_path), load(tmp_path, lora_rank=2)
    lm.checkpoint_activations()
    ids, targets = torch.randint(1, 512, (2, sum(LENGTHS)))
    expected = torch.cat([stock(part[None]).logits[0] for part in ids.split(LENGTHS)])
    embeds = lm.embed(ids.tolist()).requires_grad_()
    loss = token_loss(
        lm.output_layer(), lm.config.vocab_size, lm.forward_packed(embeds, LENGTHS), targets
    )
    torch.testing.assert_close(loss, functional.cross_entropy(expected, targets, reduction="sum"))

    logits = torch.cat([stock(inputs_embeds=x[None]).logits[0] for x in embeds.split(LENGTHS)])
    losses = loss, functional.cross_entropy(logits, targets, reduction="sum")
    ours, theirs = (torch.autograd.grad(one, embeds)[0] for one in losses)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()

    with torch.no_grad():
        state, some = lm.start_decoding(), targets[:4]
        hidden = torch.cat([state(part[None]) for part in embeds[6:13].split([2, 3, 1, 1])])
        torch.testing.assert_close(
            lm.output_layer(some)(hidden), expected[[7, 10, 11, 12]][:, some]
        )
    assert len(load(tmp_path, lm_layers=1).model.base_model.layers) == 1


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ("gemma2", "gpt_oss", "mixtral", "gpt2")),
        ("gemma3_text", {"final_logit_softcapping": 30.0}),
    ],
)
def test_any_other_family_is_refused_from_its_configuration_alone(hub, tmp_path, family, settings):
    AutoConfig.for_model(family, **settings).save_pretrained(tmp_path)
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).write_text("large")
    hub.add("maker/lm", tmp_path)
    with pytest.raises(UserError, match=f"maker/lm is a {family} model.*These types work"):
        load("maker/lm")
    assert hub.downloads == [("maker/lm", "config.json")]


def test_variable_length_attention_is_given_each_sample_and_its_window(tiny, tmp_path, monkeypatch):
    """FlashAttention needs a card. Its arguments are checked by torch, and its rule is replayed."""
    write("qwen2", tiny, tmp_path)
    lm, embeds, real = load(tmp_path), torch.randn(sum(LENGTHS), 32), attention.varlen_attn
    expected = lm.forward_packed(embeds, LENGTHS)

    def varlen_attn(query, key, value, bounds, key_bounds, *longest, scale, window_size):
        tensors = (x.to("meta") for x in (query, key, value, bounds, key_bounds))
        assert real(*tensors, *longest, scale=scale, window_size=window_size).shape == query.shape
        assert bounds.dtype == torch.int32 and longest == (max(LENGTHS),) * 2
        tokens, (before, after) = torch.arange(len(query)), window_size
        sample, behind = torch.bucketize(tokens, bounds, right=True), tokens[:, None] - tokens
        mask = (
            (sample[:, None] == sample) & (-behind <= after) & ((behind <= before) | (before < 0))
        )
        heads = (x.transpose(0, 1) for x in (query, key, value))
        return functional.scaled_dot_product_attention(*heads, mask, scale=scale).transpose(0, 1)

    monkeypatch.setattr(attention, "varlen_attn", varlen_attn)
    monkeypatch.setattr(
        attention, "plain_packing", partial(attention.flash_packing, device=lm.device)
    )
    torch.testing.assert_close(lm.forward_packed(embeds, LENGTHS), expected)

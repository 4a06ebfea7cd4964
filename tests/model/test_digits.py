import copy

import numpy as np
import pytest
import torch
from painted import caption_of

from navgpt_lite.model import device
from navgpt_lite.model.digits import CaptionWriter, DigitsHead, token_loss
from navgpt_lite.model.head import FeatureShape
from navgpt_lite.model.lm import load_language_model
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.captions import parse_caption, write_caption
from navgpt_lite.roads.types import lines_of

QFORMER, VIT = FeatureShape(16, 8, queries=4, query_width=16), FeatureShape(16, 8)
CAPTIONS = [
    "Found 2 roads. Image coordinates are as follows: [[(0, 7), (64, 28)], [(5, 0), (62, 3)]]",
    "No roads found",
    "Found 1 road. Image coordinates are as follows: [[(219, 114), (3, 22), (180, 223)]]",
]


def build(tiny, shape=QFORMER, **keys):
    torch.manual_seed(0)
    recipe = ModelRecipe(lm=tiny.vicuna, four_bit=False, **keys)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "pick_dtype", lambda _: torch.float32)
        lm = load_language_model(recipe)
    return lm, DigitsHead(recipe, shape, lm, 224)


def features(tiles, seed=0):
    rng = torch.Generator().manual_seed(seed)
    return {
        "queries": torch.randn(tiles, 4, 16, generator=rng),
        "patches": torch.randn(tiles, 16, 16, 8, generator=rng),
    }


def only(batch, row):
    return {name: values[row : row + 1] for name, values in batch.items()}


def stock(lm):
    """Return `lm` as plain transformers runs it."""
    model = copy.deepcopy(lm.model)
    model.set_attn_implementation("eager")
    return model


def teach(head, captions):
    rng = np.random.default_rng(0)
    return [head.example(parse_caption(text), rng) for text in captions]


@pytest.fixture(scope="module")
def overfit(tiny):
    lm, head = build(tiny)
    lm.tokenizer.pad_token = lm.tokenizer.eos_token
    lm.model.base_model.requires_grad_(
        True
    )  # a random LM has nothing for a projection alone to steer
    optimizer = torch.optim.Adam([*head.parameters(), *lm.parameters()], 5e-3)
    for _ in range(150):
        optimizer.zero_grad()
        head.loss(lm, features(3), teach(head, CAPTIONS)).backward()
        optimizer.step()
    return lm.requires_grad_(False), head


@pytest.mark.parametrize(("shape", "image_tokens"), [(QFORMER, 4), (VIT, 36)])
def test_loss_and_gradient_are_the_stock_models_on_the_answer(
    tiny, monkeypatch, shape, image_tokens
):
    monkeypatch.setattr("navgpt_lite.model.digits.CHUNK_LOGITS", 9000)
    lm, head = build(tiny, shape)
    batch, examples, expected = features(3), teach(head, CAPTIONS), 0
    assert [name for name, _ in head.named_parameters()] == ["projection.weight", "projection.bias"]
    assert head.prompt[0] == lm.tokenizer.bos_token_id
    for prefix, example in zip(head.prefix(lm, batch), examples, strict=True):
        assert len(prefix) == head.prefix_tokens == image_tokens + len(head.prompt)
        assert torch.equal(prefix[image_tokens:], lm.embed(head.prompt))
        embeds = torch.cat([prefix, lm.embed(example.answer)])[None]
        labels = torch.tensor([[-100] * len(prefix) + example.answer])
        expected += stock(lm)(inputs_embeds=embeds, labels=labels).loss * example.tokens
    loss, weight = head.loss(lm, batch, examples), head.projection.weight
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x / 3, weight) for x in (loss, expected)))
    with torch.no_grad():
        assert head.loss(lm, batch, examples) == loss


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sure", [False, True])
def test_the_loss_and_its_gradient_hold_in_16_bits(tiny, monkeypatch, dtype, sure):
    monkeypatch.setattr(device, "pick_dtype", lambda _: dtype)
    lm = load_language_model(ModelRecipe(lm=tiny.vicuna, four_bit=False))
    torch.manual_seed(0)
    weight, targets = lm.model.lm_head.weight, torch.arange(100)
    hidden = (1.5 * weight[targets] if sure else torch.randn(100, 64).to(dtype)).requires_grad_()
    exact = torch.nn.functional.cross_entropy(
        (hidden @ weight.T).double(), targets, reduction="sum"
    )
    loss = token_loss(lm.output_layer(), lm.config.vocab_size, hidden, targets)
    assert loss.item() == pytest.approx(exact.item(), rel=0.005) and (exact < 5) == sure
    ours, theirs = (torch.autograd.grad(one, hidden)[0].float() for one in (loss, exact))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_an_overfit_model_gives_its_captions_back(overfit):
    lm, head = overfit
    drawings = head.decode(lm, features(3), 200)
    assert [write_caption(drawing) for drawing in drawings] == CAPTIONS
    assert all(
        drawing.complete and min([1, *[road.confidence for road in drawing.roads]]) > 0.9
        for drawing in drawings
    )


def test_unconstrained_generate_writes_the_same_and_stops_though_pad_is_eos(overfit):
    lm, head = overfit
    eos = lm.tokenizer.eos_token_id
    for prefix, caption in zip(head.prefix(lm, features(3)), CAPTIONS, strict=True):
        tokens = stock(lm).generate(
            inputs_embeds=prefix[None], do_sample=False, max_new_tokens=200, pad_token_id=eos
        )
        assert tokens[0].tolist() == [*lm.tokenizer.encode(caption, add_special_tokens=False), eos]


def plain_constrained_greedy(lm, head, features, max_tokens):
    """One tile, one token a pass, the whole vocabulary, and no cache."""
    answer, embeds, model = (
        CaptionWriter(head.grammar, max_tokens),
        head.prefix(lm, features),
        stock(lm),
    )
    for place in range(max_tokens):
        logits = model(inputs_embeds=embeds).logits[0, -1]
        if place == len(answer.tokens) and answer.allowed:
            answer.choose(logits[answer.allowed].numpy())
        if place == len(answer.tokens):
            break
        embeds = torch.cat([embeds, lm.embed([[answer.tokens[place]]])], dim=1)
    return answer.prediction()


@torch.no_grad()
def test_batched_and_single_answers_equal_plain_constrained_greedy_decoding(overfit):
    lm, head = overfit
    batch, max_tokens = {name: 3 * x for name, x in features(12, seed=1).items()}, 100
    batched = head.decode(lm, batch, max_tokens)
    assert len({len(write_caption(drawing)) for drawing in batched}) > 2
    for row, drawing in enumerate(batched):
        plain = plain_constrained_greedy(lm, head, only(batch, row), max_tokens)
        for fast in (drawing, *head.decode(lm, only(batch, row), max_tokens)):
            assert (write_caption(fast), fast.complete) == (write_caption(plain), plain.complete)
            assert [road.confidence for road in fast.roads] == pytest.approx(
                [road.confidence for road in plain.roads], abs=1e-4
            )


def test_a_long_caption_is_taught_whole_and_an_answer_past_the_limit_says_so(tiny, overfit):
    lm, head = build(tiny, max_tokens=16)
    (example,) = teach(head, CAPTIONS[:1])
    assert lm.tokenizer.decode(example.answer[:-1]).strip() == CAPTIONS[0]
    assert example.answer[-1] == lm.tokenizer.eos_token_id

    lm, head = overfit
    cut, empty, _ = head.decode(lm, features(3), example.tokens - 4)
    assert (cut.complete, empty.complete) == (False, True)
    assert write_caption(cut) == caption_of(lines_of(parse_caption(CAPTIONS[0]).roads[:1]))


def test_presence_teaches_and_answers_only_whether_there_is_a_road(tiny):
    lm, head = build(tiny, task="presence")
    answers = ["Found a road", "No roads found"]
    assert teach(head, CAPTIONS[:2]) == teach(head, answers)
    assert {write_caption(drawing) for drawing in head.decode(lm, features(4), 32)} <= set(answers)

"""What the digits head would ask of a card, at the depth of a 7B model."""

import numpy as np
import pytest
import torch
from device_counts import counting
from sketches import new_model

from navgpt_lite.model import attention
from navgpt_lite.model.attention import DecodeState
from navgpt_lite.roads.types import Road, Sample


@pytest.fixture(scope="module")
def model(tiny, deep_lm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("navgpt_lite.model.device.pick_dtype", lambda device: torch.bfloat16)
        return new_model(tiny.blip2, deep_lm, four_bit=False, lora_rank=2, max_tokens=32)


def test_a_micro_batch_never_waits_and_repeats_nothing_for_its_tiles_or_tokens(model, monkeypatch):
    monkeypatch.setattr("navgpt_lite.model.device.has_flash_attention", lambda device: True)
    monkeypatch.setattr(attention, "varlen_attn", lambda q, k, v, *_, **__: q + k + v)

    def count(tiles, roads):
        sample = Sample([Road(np.array([[0.0, 9], [60, 9]]))] * roads)
        examples, queries = [model.example(sample, None)] * tiles, torch.zeros(tiles, 32, 32)
        model.zero_grad()
        with counting(model, queries) as counts:
            model({"queries": queries}, examples).backward()
        return counts

    few, many = count(tiles=2, roads=1), count(tiles=7, roads=5)
    assert few.waits == many.waits == []
    assert few.operations == many.operations


def test_a_decoding_step_waits_once_and_casts_no_lora_weight(model, monkeypatch):
    read, before_steps = DecodeState.__call__, []

    def counted(*arguments):
        before_steps.append((len(counts.waits), counts.casts_of_weights))
        return read(*arguments)

    monkeypatch.setattr(DecodeState, "__call__", counted)
    monkeypatch.setattr(model.head.grammar, "openings", dict.fromkeys(model.head.grammar.xs, 2))
    # Whichever token comes first, two roads follow.
    with counting(model, queries := torch.randn(3, 32, 32)) as counts:
        model.decode({"queries": queries})
    waits, casts = np.diff(before_steps, axis=0).T
    assert len(waits) > 2 and set(waits) == {1}
    assert casts[0] == 32 * 7 * 2 and not casts[1:].any()

"""The loop, the schedule and the cache, around a model that costs nothing."""

import itertools
import os
import resource
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from training_runs import ROADS, SIZE_PX, metrics, write_tiles

from navgpt_lite.dataset.storage import open_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.files import CACHE_VARIABLE
from navgpt_lite.model.encoders.encoder import open_encoder
from navgpt_lite.recipe import ModelRecipe, TrainRecipe
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.training import batches
from navgpt_lite.training.batches import FeatureCache, make_room
from navgpt_lite.training.folder import list_checkpoints
from navgpt_lite.training.loop import Trainer, TrainingState
from navgpt_lite.training.plan import Schedule


class RoadCounter(nn.Module):
    def __init__(self, on_loss=lambda model, loss: loss):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.on_loss, self.passes = nn.Linear(32, 1), on_loss, 0

    def example(self, sample, rng):
        caption, roads = write_caption(sample), sample.roads
        return SimpleNamespace(tokens=len(caption), target=len(roads) + 0.1 * rng.random())

    def forward(self, features, examples):
        self.passes += self.training
        guesses = self.linear(features["patches"].float().mean((1, 2)))[:, 0]
        loss = sum(e.tokens * (g - e.target) ** 2 for g, e in zip(guesses, examples, strict=True))
        return self.on_loss(self, loss)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tiles(tmp_path_factory.mktemp("tiles"))


@pytest.fixture
def open_cache(tiny, data, tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))

    def open_cache(data=data, **keys):
        encoder = open_encoder(ModelRecipe(**{"encoder": tiny.dinov2, **keys}), SIZE_PX)
        tiles = open_dataset(data).split("train")
        return FeatureCache(tiles, SIZE_PX, False, False, encoder, ["patches"])

    return open_cache


@pytest.fixture
def cache(open_cache):
    cache = open_cache()
    cache.fill(range(len(ROADS)))
    return cache


@pytest.fixture
def fit(cache, tmp_path):
    def fit(model, output="run", tokens=4096, **keys):
        recipe = TrainRecipe(**{"batch_size": 4, "max_steps": 8, "learning_rate": 0.01, **keys})
        schedule = Schedule(recipe, 0, len(ROADS), (len(ROADS),))
        plan = SimpleNamespace(schedule=schedule, train=cache, held_out=cache)
        plan.recipe = SimpleNamespace(output=tmp_path / output)
        plan.memory = SimpleNamespace(micro_tokens=tokens, tile_tokens=0)
        return Trainer(model, plan).fit()

    return fit


def test_accumulation_does_not_change_the_result(fit, tmp_path):
    whole, split = RoadCounter(), RoadCounter()
    fit(whole, "whole")
    fit(split, "split", tokens=1)
    assert (whole.passes, split.passes) == (8, 32)
    torch.testing.assert_close(split.linear.weight, whole.linear.weight)
    losses = dict(metrics(tmp_path / "split", "loss"))
    assert losses == pytest.approx(dict(metrics(tmp_path / "whole", "loss")), rel=1e-5)


def test_every_epoch_sees_each_tile_once_in_a_new_order():
    schedule = Schedule(TrainRecipe(epochs=3, batch_size=4), seed=0, tiles=10)
    seen = [tile for step in range(schedule.steps) for tile in schedule.batch(step)]
    epochs = [tuple(seen[start : start + 10]) for start in (0, 10, 20)]
    assert len(set(epochs)) == 3 and all(sorted(epoch) == list(range(10)) for epoch in epochs)


def test_tiles_are_drawn_in_proportion_to_their_weights_and_all_of_those_are_visited():
    schedule = Schedule(TrainRecipe(epochs=24, batch_size=4), 0, 4, weights=(0.5, 0.5, 1, 6))
    seen = [tile for step in range(schedule.steps) for tile in schedule.batch(step)]
    assert [seen.count(tile) for tile in range(4)] == [6, 6, 12, 72]
    short = Schedule(TrainRecipe(max_steps=1, batch_size=2), 0, 4, weights=schedule.weights)
    assert short.visited() == sorted(set(short.batch(0)))


def test_a_small_dataset_is_trained_on_for_the_fewest_steps_allowed():
    recipe = TrainRecipe(epochs=2, min_steps=50)
    assert [Schedule(recipe, 0, tiles).steps for tiles in (16, 800)] == [50, 200]


@pytest.mark.parametrize("decay", ["linear", "cosine"])
def test_the_learning_rate_rises_to_its_peak_and_falls_to_its_floor(decay):
    recipe = TrainRecipe(max_steps=1000, learning_rate=1, decay=decay, decay_to=0.25)
    rates = [Schedule(recipe, 0, 10).learning_rate(step, 0) for step in range(1000)]
    assert rates[0] < 0.05 and rates[50] == 1 and rates[-1] == pytest.approx(0.25, abs=0.01)
    assert rates[:51] == sorted(rates[:51]) and rates[50:] == sorted(rates[50:], reverse=True)


def test_the_warm_up_is_a_tenth_of_a_short_time_limit():
    schedule = Schedule(TrainRecipe(max_steps=1000, max_minutes=1, learning_rate=1), 0, 10)
    assert schedule.learning_rate(3, 6) > 0.95


@pytest.mark.parametrize("steps", [20, 100, 1000, 20_000])
def test_validation_scores_few_tiles_beside_those_trained_on(steps):
    schedule = Schedule(TrainRecipe(max_steps=steps), 0, tiles=5000, held_out_tiles=(1000,))
    due = [step for step in range(1, steps) if schedule.validates_after(step)] + [steps]
    assert sum(len(schedule.validated(step)) for step in due) <= 0.1 * steps * 8
    assert len({tuple(schedule.validated(step)) for step in due}) == 1


def test_a_time_limit_shortens_the_schedule(fit, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count().__next__)  # a second for each step
    monkeypatch.setattr("navgpt_lite.training.loop.time", clock)
    done = fit(RoadCounter(), max_steps=10_000, max_minutes=1, warmup_steps=0)
    rates = [rate for _, rate in metrics(tmp_path / "run", "learning_rate")]
    assert 55 < done.seconds <= 60 and rates[-1] < rates[0] / 30


def test_the_weights_that_validate_best_are_kept_across_a_resume(fit, tmp_path):
    scored = []

    def worse_each_time(model, loss):
        if model.training:
            return loss
        scored.append(model.linear.weight.detach().clone())
        return torch.tensor(float(len(scored)))

    keys = {"batch_size": 64, "max_steps": 24, "tokens": 10**6}
    model, resumed = RoadCounter(worse_each_time), RoadCounter()
    assert fit(model, **keys).best_step == fit(resumed, **keys).best_step == 8
    assert len(scored) == 3 and not torch.equal(scored[0], scored[-1])
    assert torch.equal(model.linear.weight, scored[0])
    assert torch.equal(resumed.linear.weight, scored[0])


def test_a_loss_that_is_not_finite_stops_and_keeps_the_last_good_checkpoint(fit, tmp_path):
    model = RoadCounter(lambda model, loss: loss * (torch.nan if model.passes == 7 else 1))
    with pytest.raises(UserError, match=r"(?s)loss became nan after step 6.*train.learning_rate"):
        fit(model, save_every=2)
    names = [path.stem for path in list_checkpoints(tmp_path / "run")]
    assert names == ["step-00000002", "step-00000004"]


def test_float16_gradients_are_scaled_so_that_they_do_not_vanish(fit):
    def moved(dtype):
        # On its way back through float16, a gradient of 1e-9 rounds to zero.
        model = RoadCounter(lambda model, loss: loss.half().float() * 1e-7)
        model.dtype, before = dtype, model.linear.bias.item()
        fit(model, str(dtype))
        return abs(model.linear.bias.item() - before)

    assert moved(torch.float32) == 0 and moved(torch.float16) > 0.01


def test_float16_gradients_that_no_scale_makes_finite_stop_the_run(fit):
    model = RoadCounter(lambda model, loss: loss + (loss - loss.detach()).sqrt())
    model.dtype = torch.float16
    with pytest.raises(UserError, match=r"gradient became (nan|inf) after step 16"):
        fit(model, max_steps=30)


def test_a_damaged_checkpoint_is_skipped_for_the_one_before(fit, tmp_path):
    unbroken, resumed = RoadCounter(), RoadCounter()
    fit(unbroken, save_every=3)
    newest = list_checkpoints(tmp_path / "run")[-1]
    newest.write_bytes(newest.read_bytes()[:-1])
    fit(resumed, save_every=3)
    assert resumed.passes == 2 and torch.equal(resumed.linear.weight, unbroken.linear.weight)
    assert [step for step, _ in metrics(tmp_path / "run", "loss")] == list(range(1, 9))


def test_a_checkpoint_that_lacks_a_trained_weight_is_refused(fit):
    fit(RoadCounter())
    larger = RoadCounter()
    larger.projection = nn.Linear(2, 2)
    with pytest.raises(UserError, match=r"missing tensors: projection\.bias"):
        fit(larger)


def test_a_full_disk_is_explained_and_loses_no_checkpoint(fit, tmp_path):
    fit(RoadCounter())
    folder = tmp_path / "run" / "checkpoints"
    before = {path: path.read_bytes() for path in folder.iterdir()}
    state = TrainingState(nn.Linear(2000, 2000), TrainRecipe())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        with pytest.raises(UserError, match=r"(?s)could not write .*step-.*disk is full"):
            state.save(tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def features(cache, index):
    return cache.read(index, None)[1]["patches"]


def test_cached_features_are_the_encoders_in_16_bits(float32, cache):
    cached = torch.stack([features(cache, 2), features(cache, 0)])
    fresh = cache.encoder([cache.tiles.image(2), cache.tiles.image(0)], ["patches"])["patches"]
    assert cached.itemsize == 2
    torch.testing.assert_close(cached, fresh.half())


def test_a_cut_cache_file_is_never_read_and_is_made_again(cache):
    before = features(cache, 1)
    path = cache.folder / "patches-1.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match="removed or cut"):
        features(cache, 1)
    cache.fill(range(len(ROADS)))
    assert torch.equal(features(cache, 1), before)


def test_the_cache_follows_the_content_of_the_tiles_and_the_encoder(
    cache, open_cache, tiny, tmp_path
):
    folder = write_tiles(tmp_path / "copy")
    assert open_cache(folder).missing([0]) == []
    assert open_cache(write_tiles(folder, ground="brown")).missing([0]) == [0]
    assert open_cache(encoder_layers=[1]).missing([0]) == [0]

    encoder = shutil.copytree(tiny.dinov2, tmp_path / "encoder")
    open_cache(encoder=str(encoder)).fill([0])
    weights = encoder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\x01" * 4)
    assert open_cache(encoder=str(encoder)).missing([0]) == [0]


def test_muon_steps_as_torchs_does_and_resumes_exactly(tmp_path, float32):
    def new_state():
        torch.manual_seed(0)
        state = TrainingState(nn.Conv2d(8, 16, 2), TrainRecipe(optimizer="muon"))
        return state, state.weights["weight"], state.weights["bias"]

    def step(optimizer, *weights):
        for weight in weights:
            weight.grad = (1000 * weight.detach()).sin()
        optimizer.step()

    (state, weight, bias), (resumed, *others) = new_state(), new_state()
    first, stock = weight.detach().flatten(1).clone(), nn.Parameter(weight.flatten(1).clone())
    step(torch.optim.Muon([stock], weight_decay=0.05, adjust_lr_fn="match_rms_adamw"), stock)
    step(state.optimizer, weight, bias)
    torch.testing.assert_close(weight.flatten(1) - first, stock - first, atol=2e-5, rtol=0)

    state.save(tmp_path)
    resumed.resume(tmp_path)
    step(state.optimizer, weight, bias)
    step(resumed.optimizer, *others)
    assert torch.equal(others[0], weight) and torch.equal(others[1], bias)


def test_the_features_used_longest_ago_make_room_but_never_those_in_use(
    open_cache, tmp_path, monkeypatch
):
    caches = [open_cache(write_tiles(tmp_path / one, one)) for one in ("red", "blue", "grey")]
    for age, cache in enumerate(caches):
        cache.fill([0])
        os.utime(cache.folder, (age, age))
    size = (caches[0].folder / "patches-0.safetensors").stat().st_size
    monkeypatch.setattr(batches, "CACHE_BYTES", 3 * size)
    features(caches[0], 0)
    make_room(size)
    assert [cache.folder.exists() for cache in caches] == [True, False, True]
    with pytest.raises(UserError, match=f"features need .* set {CACHE_VARIABLE}"):
        make_room(2**60)
    assert [cache.folder.exists() for cache in caches] == [True, False, False]

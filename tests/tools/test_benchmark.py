import json
import os

import benchmark
import pytest
from accelerate.state import AcceleratorState
from benchmarks import decode, race, scene, train, workload


def here(function, *arguments):
    """Stands in for a new process. The two trainers each configure accelerate for a whole one."""
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        return function(*arguments)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def small(tiny, monkeypatch):
    """Arguments for the least that tries every part, all in this process."""
    for module in (benchmark, race, train, decode, scene):
        monkeypatch.setattr(module, "apart", here)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the rivals set variables
    monkeypatch.setattr(workload, "SCENE_PX", 256)
    monkeypatch.setattr(workload, "LARGER", 4)
    monkeypatch.setattr(decode, "BATCH_TILES", 2)
    monkeypatch.setattr(scene, "STAND_IN_EPOCHS", 1)
    bases = [f"model.encoder={tiny.dinov2}", f"model.lm={tiny.vicuna}", "model.encoder_layers=[2]"]
    return [*bases, "train.batch_size=2", "--tiles", "2", "--rounds", "1"]


def test_the_rivals_do_the_same_work_and_a_page_gets_their_tables(small, tmp_path, capsys):
    page = tmp_path / "speed.md"
    page.write_text(f"Before\n{benchmark.MARK}\nstale\n{benchmark.MARK}\nAfter\n")
    assert benchmark.main([*small, "--json", "--into", str(page)]) == 0
    parts = {part["part"]: part for part in map(json.loads, capsys.readouterr().out.splitlines())}
    assert list(parts) == ["train", "decode", "scene", "build"]

    tokens, losses = parts["train"]["answer_tokens"], parts["train"]["loss"]
    for name in train.BASELINES:
        assert tokens[name] == tokens["ours"]
        assert losses[name] == pytest.approx(losses["ours"], rel=0.01)
    assert parts["decode"]["answers_equal"] == parts["decode"]["answers_checked"] == 2
    assert {"speedup_over_default", "speedup_over_tuned"} <= parts["decode"].keys()

    before, tables, after = page.read_text().split(benchmark.MARK)
    assert (before, after) == ("Before\n", "\nAfter\n")
    assert "| scene | mapping |" in tables and "stale" not in tables


def test_a_speedup_is_over_the_fastest_form_of_a_baseline():
    seconds = {"default": 12, "tuned_a": 8, "tuned_b": 6, "ours": 3}
    figures = {name: {"seconds": value} for name, value in seconds.items()}
    assert race.speedups(figures) == {"speedup_over_default": 4, "speedup_over_tuned": 2}

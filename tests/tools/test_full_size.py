import shutil

import check_full_size as tool


def test_the_full_size_checks_stages_agree_on_tiny_models(tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny.blip2, tmp_path / "blip2")
    shutil.copytree(tiny.vicuna, tmp_path / "vicuna")
    tool.write_tiles(tmp_path)
    stages = [tool.train(tmp_path, "coords"), tool.merge(tmp_path, "coords")]
    stages.append(tool.run_merged(tmp_path))
    monkeypatch.setattr(tool, "ON_CARD", True)
    stages[0]["estimate_gib"] = 7

    def failures(stage, **figures):
        measured = [one | {"resident_gib": 1, "card_gib": 7.5} for one in stages]
        measured[stage] |= figures
        return [claim for claim, holds in tool.judge("coords", *measured).items() if not holds]

    assert failures(0) == []
    assert failures(1, resident_gib=21) == ["coords: every stage stays within 20 GiB"]
    assert failures(0, card_gib=8.1) == ["coords: training fits in 8 GiB"]
    assert failures(0, card_gib=5) == ["coords: the dry run's estimate is off by 40%"]
    assert failures(2, loss=1.1 * stages[1]["loss"]) == ["coords: merging moves the loss by 10.00%"]

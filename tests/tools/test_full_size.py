import shutil

import check_full_size as tool


def test_the_full_size_checks_stages_agree_on_tiny_models(tiny, tmp_path):
    shutil.copytree(tiny.blip2, tmp_path / "blip2")
    shutil.copytree(tiny.vicuna, tmp_path / "vicuna")
    tool.write_tiles(tmp_path)
    stages = [tool.train(tmp_path, "coords"), tool.merge(tmp_path, "coords")]
    stages.append(tool.run_merged(tmp_path))
    on_card = {"card_gib": stages[0]["estimate_gib"]}

    def failures(resident_gib):
        measured = [stage | on_card | {"resident_gib": resident_gib} for stage in stages]
        return [claim for claim, holds in tool.judge("coords", *measured).items() if not holds]

    assert failures(1) == []
    assert failures(21) == ["coords: every stage stays within 20 GiB"]

import shutil
import warnings

import check_full_size as tool
import check_gpu
import pytest
import torch

from navgpt_lite.model import attention
from navgpt_lite.model.attention import DecodeState


def test_every_stage_of_the_full_size_check_passes_on_tiny_models(
    tiny, tmp_path, monkeypatch, capsys
):
    shutil.copytree(tiny.blip2, tmp_path / "blip2")
    shutil.copytree(tiny.vicuna, tmp_path / "vicuna")
    monkeypatch.setattr(tool, "apart", lambda function, *arguments: function(*arguments))
    assert tool.report(tool.check(tmp_path)) == 0
    table = capsys.readouterr().out
    assert "| pointer: predict |" in table and "| coords: merging moves the loss" in table


@pytest.mark.parametrize(
    ("stage", "figures", "failure"),
    [
        ("merge", {"resident_gib": 21}, "every stage stays within 20 GiB"),
        ("train", {"card_gib": 7.6}, "train fits in 8 GiB"),
        ("predict", {"card_gib": 7.6}, "predict fits in 8 GiB"),
        ("train", {"card_gib": 5}, "the dry run's estimate is off by 40%"),
        ("merged", {"loss": 11}, "merging moves the loss by 10.00%"),
    ],
)
def test_each_figure_that_is_out_of_bounds_fails_its_own_check(stage, figures, failure):
    good = {"resident_gib": 1, "card_gib": 7.2, "estimate_gib": 7, "loss": 10, "adapter_mb": 1}
    stages = dict.fromkeys(["train", "predict", "merge", "merged"], good) | {stage: good | figures}
    failed = [claim for claim, holds in tool.judge("coords", stages).items() if not holds]
    assert failed == [f"coords: {failure}"]


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(check_gpu, "LAYERS", check_gpu.KERNEL_LAYERS)
        check_gpu.write_narrow_bases(root := tmp_path_factory.mktemp("narrow"))
    return root


def test_the_gpu_check_notices_attention_that_crosses_samples(narrow, monkeypatch):
    assert all(check_gpu.check_kernels(narrow).values())
    plain = attention.plain_packing
    monkeypatch.setattr(attention, "plain_packing", lambda sizes: plain([sum(sizes)]))
    assert list(check_gpu.check_kernels(narrow).values()) == [False, False, True]


@pytest.mark.filterwarnings("ignore:called a sync")
@pytest.mark.parametrize("head", ["digits", "pointer"])
def test_the_gpu_check_counts_the_waits_that_cuda_reports(narrow, monkeypatch, head):
    read = DecodeState.__call__

    def waiting(*arguments):
        for _ in range(3):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return read(*arguments)

    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    monkeypatch.setattr(DecodeState, "__call__", waiting)
    assert check_gpu.check_waits(narrow, head) == {
        f"{head}: a micro-batch waits 0 times": True,
        f"{head}: a decoding step waits 3 times": False,
    }

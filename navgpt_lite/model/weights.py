"""Frozen weights, loaded strictly: transformers would fill a missing tensor at random."""

import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from logging import getLogger
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.utils import logging

from navgpt_lite.errors import UserError
from navgpt_lite.files import replacing
from navgpt_lite.model.hub import Repo

NAMES_SHOWN = 3
GATED_PARTS = ("weights_in", "gate_proj", "up_proj")
GATED_MLP = re.compile(rf"\.mlp\.({'|'.join(GATED_PARTS)})\.")
FORMAT_1_TOKEN = "head.sight."  # of the pointer, which then had no label rate
RENAMED = (
    (FORMAT_1_TOKEN, "head.token."),
    (".attention.attention.query.", ".attention.q_proj."),
    (".attention.attention.key.", ".attention.k_proj."),
    (".attention.attention.value.", ".attention.v_proj."),
    (".attention.output.dense.", ".attention.o_proj."),
    (".mlp.weights_out.", ".mlp.down_proj."),
)

# bitsandbytes would download these kernels and run them. Given an empty place for each, it uses
# its own code instead, after a warning that is of no use to our users.
HUB_KERNELS = ("quantization-bitsandbytes", "bitsandbytes-mps")
os.environ.setdefault(
    "LOCAL_KERNELS", ":".join(f"kernels-community/{name}={os.devnull}" for name in HUB_KERNELS)
)
getLogger("bitsandbytes.backends.cpu.ops").addFilter(
    lambda record: "gemm_4bit_forward" not in record.getMessage()
)


def read_config(repo: Repo) -> PreTrainedConfig:
    """Return a repo's configuration. A model that needs its own code is refused."""
    if repo.find("adapter_config.json"):  # transformers would follow it to another model
        raise UserError(f"{repo.name} is an adapter. Give a whole base model in its place.")
    fields = repo.json("config.json")
    if fields.get("quantization_config"):
        raise UserError(
            f"{repo.name} is already quantized. Give the original, and set model.four_bit."
        )
    if (kind := str(fields.get("model_type"))) not in CONFIG_MAPPING:
        raise UserError(
            f"{repo.name} is of type {kind!r}, which transformers cannot build without code from "
            "the repo, and such code is never run. Choose another model."
        )
    try:
        return AutoConfig.from_pretrained(repo.folder, trust_remote_code=False)
    except (ValueError, StrictDataclassError) as error:
        raise UserError(f"config.json in {repo.name} needs correcting: {error}") from error


def load_pretrained(
    model_class: Any, repo: Repo, is_unused: Callable[[str], bool], **options: Any
) -> Any:
    """Return a frozen model. A tensor that it lacks is an error, unless `is_unused`."""
    read_tensors(*repo.weights())  # only maps the files, and names one that is damaged
    with quietly():
        model, report = model_class.from_pretrained(
            None if "state_dict" in options else repo.folder,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are named below
            trust_remote_code=False,
            use_kernels=False,  # they are code from the Hub, and some have no gradient
            **options,
        )
    check_tensors(
        repo.name,
        missing=report["missing_keys"],
        unexpected=[key for key in report["unexpected_keys"] if not is_unused(key)],
        misshapen=[key for key, *_ in report["mismatched_keys"]],
    )
    return model.requires_grad_(False).eval()


def beyond_layers(key: str, layers: int) -> bool:
    """Whether a tensor belongs to a transformer layer after the first `layers`."""
    index = re.search(r"\blayers?\.(\d+)\.", key)
    return index is not None and int(index[1]) >= layers


def read_tensors(*paths: Path) -> dict[str, Tensor]:
    """Map weight files into memory. A torch file may hold only tensors, so it runs no code."""
    return {key: tensor for path in paths for key, tensor in _read_file(path).items()}


def _read_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        found = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return found.get("state_dict") or found.get("model") or found
    except Exception as error:  # torch raises nearly any type for a file that is not its own
        raise UserError(
            f"{path} is damaged, or holds more than plain tensors. Copy or download it again."
        ) from error


def open_tensors(path: Path) -> safe_open:
    # Mapped pages would count as the process's own memory.
    return safe_open(path, framework="pt", backend="pread")


def is_whole(path: Path) -> bool:
    """Return whether `path` exists and holds every byte that its header promises."""
    try:
        with open_tensors(path):
            return True
    except (SafetensorError, FileNotFoundError):
        return False


def save_tensors(
    tensors: dict[str, Tensor], path: Path, header: dict[str, str] | None = None
) -> None:
    """Write a safetensors file, which appears whole or not at all."""
    plain = {key: tensor.detach().contiguous().cpu() for key, tensor in tensors.items()}
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would make it private, whatever the umask
        save_file(plain, draft, {"format": "pt", **(header or {})})
        draft.chmod(mode)


def fill(module: nn.Module, tensors: dict[str, Tensor], name: str) -> None:
    """Give a module on the meta device exactly `tensors`, copied into its own types."""
    wanted = module.state_dict()
    check_fit(name, tensors, wanted)
    copies = {key: tensors[key].to(slot.dtype, copy=True) for key, slot in wanted.items()}
    module.load_state_dict(copies, assign=True)


def match_names(
    tensors: dict[str, Tensor], names: Collection[str], for_training: bool = False
) -> dict[str, Tensor]:
    """Return stored weights, LoRA or moments under the `names` that they have today.

    After 5.17, transformers renamed DINOv2's layers, and split DINOv2-giant's `weights_in` in two.
    """
    matched = {"head.label_rate": torch.zeros(1)} if f"{FORMAT_1_TOKEN}weight" in tensors else {}
    for name, tensor in tensors.items():
        fused, gate, up = (GATED_MLP.sub(f".mlp.{part}.", name) for part in GATED_PARTS)
        if name not in names and name == fused and gate in names:
            is_shared = ".lora_A." in name or not tensor.ndim
            matched[gate], matched[up] = (tensor, tensor) if is_shared else tensor.chunk(2)
        elif name not in names and fused in names and {gate, up} <= tensors.keys():
            if for_training:  # the two ranks add up, so the joined LoRA has no place to go
                raise UserError(
                    "this LoRA on DINOv2-giant was trained with a newer transformers. To train it "
                    "further, run `pip install --upgrade transformers`."
                )
            pair = tensors[gate], tensors[up]
            matched[fused] = torch.block_diag(*pair) if ".lora_B." in name else torch.cat(pair)
        else:
            others = (name.replace(a, b) for pair in RENAMED for a, b in (pair, pair[::-1]))
            matched[next((one for one in (name, *others) if one in names), name)] = tensor
    return matched


def check_fit(name: str, found: dict[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
    check_tensors(
        name,
        missing=wanted.keys() - found.keys(),
        unexpected=found.keys() - wanted.keys(),
        misshapen=[key for key in wanted if key in found and found[key].shape != wanted[key].shape],
    )


def check_tensors(name: str, **faults: Collection[str]) -> None:
    for fault, keys in faults.items():
        if keys:
            shown = ", ".join(sorted(keys)[:NAMES_SHOWN])
            more = f" and {len(keys) - NAMES_SHOWN} more" if len(keys) > NAMES_SHOWN else ""
            raise UserError(
                f"{name} does not fit its configuration; {fault} tensors: {shown}{more}. "
                "Check that it is the model you meant, and copy or download it again."
            )


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' bars, and its report of the tensors that were left out on purpose."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **{**kw, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)

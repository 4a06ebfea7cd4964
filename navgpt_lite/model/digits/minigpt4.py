"""MiniGPT-4's trained projection, as a starting point for the digits head's."""

from torch import Tensor, nn

from navgpt_lite.errors import UserError
from navgpt_lite.model.hub import open_file
from navgpt_lite.model.weights import read_tensors


def start_from_minigpt4(projection: nn.Module, source: str) -> None:
    repo, filename = open_file(source)
    found = read_tensors(repo.file(filename))
    start = {}
    for name, slot in projection.state_dict().items():
        if not isinstance(tensor := found.get(f"llama_proj.{name}"), Tensor):
            raise UserError(f"{source} has no llama_proj.{name}. Give a MiniGPT-4 checkpoint.")
        if tensor.shape != slot.shape:
            raise UserError(
                f"llama_proj.{name} in {source} is {tuple(tensor.shape)}, but these base "
                f"models need {tuple(slot.shape)}. Give the checkpoint that was made for them."
            )
        start[name] = tensor
    projection.load_state_dict(start)

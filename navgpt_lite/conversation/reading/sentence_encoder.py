"""A pretrained sentence encoder, and a classifier over its embeddings."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from more_itertools import chunked
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer

from navgpt_lite.model.hub import open_repo
from navgpt_lite.model.weights import load_pretrained

BATCH = 64
SHARPNESS, RIDGE = 2.0, 0.5


class SentenceEncoder:
    def __init__(self, name: str) -> None:
        repo = open_repo(name, ("config.json", "tokenizer*.json"))
        self._model = load_pretrained(AutoModel, repo, lambda key: key.endswith("position_ids"))
        self._tokenizer = AutoTokenizer.from_pretrained(repo.folder)

    def is_word(self, word: str) -> bool:
        """Whether the vocabulary holds it whole, or but for a plural's s."""
        return self._tokenizer.tokenize(word)[1:] in ([], ["##s"])

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return the mean of each text's token embeddings, at unit length."""
        sums = []
        for batch in chunked(texts, BATCH):
            tokens = self._tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
            states = self._model(**tokens).last_hidden_state
            sums.append((states * tokens["attention_mask"][..., None]).sum(dim=1))
        return torch.nn.functional.normalize(torch.cat(sums)).numpy()


class Classifier:
    """Kernel ridge regression from embeddings to classes."""

    def __init__(self, encoder: SentenceEncoder, classes: Mapping[str, str]) -> None:
        """`classes` holds the class of each example."""
        texts = sorted(classes, key=len)  # so that a batch needs little padding
        self._encoder, self._examples = encoder, encoder(texts)
        self._names, codes = np.unique([classes[text] for text in texts], return_inverse=True)
        kernel = _kernel(self._examples @ self._examples.T) + RIDGE * np.eye(len(texts))
        self._weights = np.linalg.solve(kernel, np.eye(len(self._names))[codes])

    def __call__(self, text: str) -> tuple[str, float, float]:
        """Return the class, its lead over the next, and the likeness to the nearest example."""
        cosines = self._examples @ self._encoder([text])[0]
        scores = _kernel(cosines) @ self._weights
        *_, second, best = scores.argsort()
        return str(self._names[best]), scores[best] - scores[second], cosines.max()


def _kernel(cosines: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.exp(SHARPNESS * (cosines - 1))

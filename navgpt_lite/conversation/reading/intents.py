"""Which kind of question a sentence is, by its keywords and what they mean.

The keywords of a listed wording need no model. Any others are embedded by a pretrained sentence
encoder, which judges first whether an unlisted word changes the subject, and then the kind.
"""

from collections.abc import Mapping
from functools import cached_property

from navgpt_lite.conversation.reading.lexicon import FOREIGN, listed, terms
from navgpt_lite.conversation.reading.sentence_encoder import Classifier, SentenceEncoder
from navgpt_lite.errors import UserError
from navgpt_lite.terminal import log

OTHER = "other"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LEAST_LIKENESS = 0.62  # the cosine with the nearest wording
WORD_LEAD, KIND_LEAD = 0.4, 0.1  # of one class's score over the next
LEAST_OVERLAP = 0.6  # without the encoder: the share of keywords in common with a wording


class Intents:
    def __init__(self, kinds: Mapping[str, str]) -> None:
        """`kinds` holds the kind of each wording."""
        self._grammar = set(listed("grammar"))
        self._kinds = {self._plain(sentence): kind for sentence, kind in kinds.items()}
        self._by_keywords = {self.keywords(s): kind for s, kind in self._kinds.items()}

    def keywords(self, sentence: str) -> frozenset[str]:
        return frozenset(sentence.split()) - self._grammar

    def new_words(self, sentence: str) -> frozenset[str]:
        return self.keywords(sentence).difference(*self._by_keywords, ["except"])

    def kind(self, sentence: str) -> str:
        """Return a key of the listed wordings."""
        words, new = self.keywords(sentence), self.new_words(sentence)
        overlap, kind = max(
            (len(words & o) / len(words | o), k) for o, k in self._by_keywords.items()
        )
        if overlap == 1 or not self.encoder:
            return kind if overlap >= LEAST_OVERLAP and not new else OTHER
        for verdict, lead, _ in map(self._word_classifier, new):
            if verdict == OTHER or lead < WORD_LEAD:
                return OTHER
        kind, lead, likeness = self._kind_classifier(self._plain(sentence))
        return kind if lead >= KIND_LEAD and likeness >= LEAST_LIKENESS else OTHER

    def is_word(self, word: str) -> bool:
        """Whether a word that is not listed is English, and so no typing slip."""
        return bool(len(word) > 3 and self.encoder and self.encoder.is_word(word))

    def warm_up(self) -> None:
        if self.encoder:
            self._word_classifier("road"), self._kind_classifier("road")

    @cached_property
    def encoder(self) -> SentenceEncoder | None:
        try:
            return SentenceEncoder(ENCODER)
        except UserError as error:
            log.warning(f"Only plainly worded road questions can be read for now: {error}")
            return None

    @cached_property
    def _kind_classifier(self) -> Classifier:
        assert self.encoder
        return Classifier(self.encoder, self._kinds)

    @cached_property
    def _word_classifier(self) -> Classifier:
        assert self.encoder
        asking = [word for s, kind in self._kinds.items() if kind != OTHER for word in s.split()]
        sides = dict.fromkeys(asking, "roads") | {
            word: OTHER if term in FOREIGN else "roads"
            for word, term in terms().items()
            if word.isalpha() and len(word) > 2 and not term.startswith(("class=", "surface="))
        }
        return Classifier(self.encoder, sides)

    def _plain(self, sentence: str) -> str:
        return " ".join(word for word in sentence.split() if word not in self._grammar)

"""From a folder or list to utterances: the only place that guesses. docs/data.md shows the layouts."""

from .folders import read_corpus as read_corpus
from .several import read_corpora as read_corpora
from .utterances import Corpus as Corpus
from .utterances import Utterance as Utterance

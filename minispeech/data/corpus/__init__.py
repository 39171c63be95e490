"""From a folder or list to utterances: the only place that guesses. docs/data.md shows the layouts.

The way runs in one direction. Each module uses only those above it, and each reader returns what it found:

    utterances   what a corpus is, and the names of splits
    files        list a folder; find the file that a list means
    lists        bytes to lines
    tables       lines to rows with named cells
    manifests    the reader of tables, and which of a folder's tables to read
    kaldi        the reader of Kaldi's lists
    folders      the readers of layouts that have no list
    walk         choose the reader for each folder, and join what they return
    read         `read_corpus`: walk, count each recording once, name the speakers
    several      `read_corpora`: several corpora as one
    scoring      the loop over a test part, for `evaluate`
"""

from .read import read_corpus as read_corpus
from .several import read_corpora as read_corpora
from .utterances import Corpus as Corpus
from .utterances import Utterance as Utterance

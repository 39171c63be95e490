"""From a folder or a list to utterances. docs/data.md shows the layouts. Each module uses only those above it:

utterances   what a corpus is, the names of splits, and which audio two sets share
files        list a folder, and find the recording that a list means
lists        tables and Kaldi's lists
read         the layouts of folders, `read_corpus` and `read_corpora`
"""

from .read import read_corpora as read_corpora
from .read import read_corpus as read_corpus
from .utterances import Corpus as Corpus
from .utterances import Utterance as Utterance
from .utterances import each_usable as each_usable
from .utterances import split_of as split_of

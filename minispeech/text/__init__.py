"""From written text to the tokens of a text-to-speech model.

`prose` finds the sentences. In each, `lexicon` overrides words, `english` writes out numbers, and `phonemes` or
`symbols` turns the words into symbols. `Tokenizer` runs those steps and gives each symbol its id.
"""

from .symbols import SPECIAL as SPECIAL
from .symbols import nfc as nfc
from .symbols import pieces as pieces
from .symbols import speakable as speakable
from .symbols import split_symbols as split_symbols
from .symbols import tidy as tidy
from .tokenizer import Tokenizer

__all__ = ["Tokenizer"]

"""From written text to the tokens of a text-to-speech model.

`prose` cleans the text and finds its sentences. In each, `lexicon` overrides words, `normalize` writes out numbers and
signs, and `pronounce` gets `phonemes` for the words. `Tokenizer` runs those steps and gives each symbol its id.
"""

from .tokenizer import Tokenizer as Tokenizer

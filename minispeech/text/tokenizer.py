"""The one way from text to token ids, which training and synthesis share."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from ..errors import InputError
from . import prose
from .lexicon import ARPABET, Lexicon, is_ipa, merge_lexicons
from .phonemes import espeak, nearest_phonemes, parse_ipa
from .pronounce import MARKS, pronounce
from .symbols import SPECIAL, has_dotless_i, ordered, pieces, plainer_character, speakable, split_symbols, strip, tidy

START, END = SPECIAL.index("<s>"), SPECIAL.index("</s>")
MIN_EXAMPLES = 20  # a symbol that the distinct transcripts hold less often is not learnt well
NO_DIGITS = "a model of characters cannot read digits; write numbers as words, or train with --language"
MAX_LISTED = 30
NUMBER = re.compile(r"(?<!\w)\d")  # the digit of "ni3" is a tone, and may well have been learnt


def _has_a_name(mark: str) -> bool:
    """Whether a reader would say this mark aloud."""
    return mark in "&%@#§" or unicodedata.category(mark[0])[0] == "S"


def _listed(symbols: Sequence[str]) -> str:
    listed = " ".join(map(repr, symbols[:MAX_LISTED]))
    return listed if len(symbols) <= MAX_LISTED else f"{listed} and {len(symbols) - MAX_LISTED} more"


class Tokenizer:
    """Turns text into a model's symbols and their ids.

    The symbols are lower-case characters; or with `phonemes` the text's own space-separated tokens; or with a
    `language`, such as "en-us", phonemes from espeak-ng. `lexicon` maps words to respellings or, with a language, to
    IPA. `learn` makes the table `symbols` from a corpus, and `config` is what a checkpoint keeps.

    >>> tokenizer = Tokenizer()
    >>> warnings = tokenizer.learn(["A cab."])
    >>> tokenizer.symbols
    ['<pad>', '<s>', '</s>', ' ', '.', 'a', 'b', 'c']
    >>> tokenizer("Bàc")
    [1, 6, 5, 7, 2]
    """

    def __init__(
        self, *, phonemes: bool = False, language: str | None = None, lexicon: Mapping[str, str] | None = None
    ) -> None:
        if phonemes and language:
            raise InputError("--phonemes is for transcripts that are phonemes, and --language for words; give one")
        self.phonemes = phonemes
        self.language = language
        self._reads_characters = not (phonemes or language)
        self._entries = dict(lexicon or {})
        if language:
            espeak(language)  # a missing extra or an unknown code is refused at once
        if not phonemes:
            for word, said in self._entries.items():
                self._check_entry(word, said)
        self._adopt(SPECIAL, rare=(), dotless_i=False)

    def _check_entry(self, word: str, said: str) -> None:
        if ARPABET.fullmatch(said):
            raise InputError(f"--lexicon: {word!r} is in ARPAbet; respell it, or with --language write /IPA/")
        if self.language and is_ipa(said) and not parse_ipa(said, self.language):
            raise InputError(f"--lexicon: {word!r} has no sounds in {said!r}; write IPA letters between the slashes")
        if not self.language and re.fullmatch(r"/.+/|.*[ˈˌ].*", said):
            raise InputError(f"--lexicon: {word!r} is in IPA, but the model reads characters; respell it")

    def _adopt(self, symbols: Sequence[str], rare: Iterable[str], dotless_i: bool) -> None:
        self.symbols = list(symbols)
        self._ids = {symbol: index for index, symbol in enumerate(symbols) if symbol not in SPECIAL}
        self._rare = set(rare)
        self._learnt = self._ids.keys() - self._rare
        self._dotless_i = dotless_i
        self._lexicon = Lexicon(self._entries, dotless_i or self.language in ("tr", "az"))

    @classmethod
    def from_config(
        cls,
        config: Mapping[str, Any],
        *,
        phonemes: bool = False,
        language: str | None = None,
        lexicon: Mapping[str, str] | None = None,
    ) -> "Tokenizer":
        """A tokenizer that reads text as a checkpoint's config says, unless the keywords say otherwise.

        The words of `lexicon` are added to the config's. It has no table until `restore` or `learn` gives it one.
        """
        if not (phonemes or language):
            phonemes = config.get("phonemes", False)
            language = config.get("language")
        reads_alike = (phonemes, language) == (config.get("phonemes"), config.get("language"))
        kept = config.get("lexicon", {}) if reads_alike else {}
        return cls(phonemes=phonemes, language=language, lexicon=merge_lexicons(kept, lexicon or {}))

    def config(self) -> dict[str, Any]:
        """All that `from_config` and `restore` need, as plain data."""
        return dict(
            phonemes=self.phonemes,
            language=self.language,
            lexicon=self._entries,
            symbols=self.symbols,
            rare_symbols=sorted(self._rare),
            dotless_i=self._dotless_i,
        )

    def restore(self, config: Mapping[str, Any]) -> None:
        """Take the table of symbols from a checkpoint's config, in place of learning one."""
        if config.get("language") != self.language:
            raise InputError(
                f"cannot resume, because language was {config.get('language')!r}, is now {self.language!r}. "
                "Undo the change, or train in another folder"
            )
        self._adopt(config["symbols"], config.get("rare_symbols", ()), config.get("dotless_i", False))

    def learn(self, texts: Iterable[str], *, inherited: Mapping[str, Any] | None = None) -> list[str]:
        """Make the table of symbols from transcripts, and give warnings of what they cannot teach.

        The table keeps the symbols of the `inherited` config, for fine-tuning.
        """
        texts = sorted(set(texts))
        inherited = inherited or {}
        if bool(inherited.get("language")) != bool(self.language):  # the letter e is not the sound e
            inherited = {}
        old_symbols = set(inherited.get("symbols", ()))
        self._adopt(SPECIAL, rare=(), dotless_i=self._reads_characters and has_dotless_i(texts))

        counts = Counter(symbol for text in texts for symbol in self.split(text))
        learnt = {symbol for symbol, count in counts.items() if count >= MIN_EXAMPLES}
        learnt |= old_symbols - set(inherited.get("rare_symbols", ()))
        rare = (counts.keys() | old_symbols) - learnt
        if self.language:  # a rare phoneme trains the nearest common one, and needs no place in the table
            rare = {symbol for symbol in rare if nearest_phonemes(symbol, learnt) is None}
        self._adopt(ordered(learnt | rare), rare, self._dotless_i)

        warnings = []
        doubtful = [symbol for symbol in sorted(rare) if self._nearest(symbol) == [symbol] and speakable([symbol])]
        if doubtful:
            warnings.append(
                f"the transcripts hold {_listed(doubtful)} under {MIN_EXAMPLES} times each, which is too few to learn "
                "them; add sentences, or start from a trained model with --init"
            )
        numbers = [text for text in texts if self._reads_characters and NUMBER.search(text)]
        if numbers:
            warnings.append(f"{len(numbers)} of the transcripts have numbers, such as {numbers[0][:60]!r}: {NO_DIGITS}")
        return warnings

    def split(self, text: str) -> list[str]:
        """The text's symbols, whether or not the table has them."""
        text = tidy(text)
        if self.language:
            symbols = []
            for sentence in prose.split_sentences(text, self.language):
                symbols += pronounce(sentence, self.language, self._lexicon)
            return symbols
        space = " " if self.phonemes else ""
        stretches = (f"{space}{said}{space}" if said else word for word, said in self._lexicon.split(text))
        return split_symbols("".join(stretches) if self._entries else text, self.phonemes, self._dotless_i)

    def _stand_in(self, symbol: str, known: Container[str]) -> list[str] | None:
        if self.language:
            return nearest_phonemes(symbol, known)
        if self.phonemes:
            return None
        plainer = list(plainer_character(symbol))
        return plainer if all(character in known for character in plainer) else None

    def _nearest(self, symbol: str) -> list[str] | None:
        if symbol in self._learnt:
            return [symbol]
        stand_in = self._stand_in(symbol, self._learnt)
        if stand_in is not None:
            return stand_in
        return [symbol] if symbol in self._ids else self._stand_in(symbol, self._ids)

    def _fit(self, symbols: Iterable[str]) -> tuple[list[str], list[str]]:
        """Symbols of the table for these, and those that had to be left out.

        One that the corpus lacked or barely held gives way to the nearest that it held well.
        """
        fitted: list[str] = []
        left_out = set()
        previous = ""
        for symbol in symbols:
            chosen = self._nearest(symbol)
            if chosen is None or (chosen == [" "] and _has_a_name(symbol)):
                left_out.add(symbol)
            if symbol in MARKS and previous != " " and fitted[-1:] == [" "]:  # a closing quote became a space
                fitted.pop()
            is_second_space = chosen == [" "] and fitted[-1:] == [" "]
            if chosen and not is_second_space:
                fitted += chosen
            previous = symbol
        return strip(fitted), sorted(left_out)

    def doubts(self, text: str) -> list[str]:
        """What the model cannot read of a text, as warnings with their remedies."""
        symbols = self.split(text)
        fitted, left_out = self._fit(symbols)
        rare = sorted(symbol for symbol in self._rare.intersection(fitted) if speakable([symbol]))
        found = []
        if left_out:
            remedy = "respell the words with --lexicon" if self.language else "spell them out"
            found.append(f"left out symbols that the model never saw: {_listed(left_out)}; {remedy}")
        if rare:
            found.append(f"the corpus barely held {_listed(rare)}, so they may sound wrong; record more of them")
        digits = any(symbol.isdecimal() for symbol in left_out + rare) or NUMBER.search("".join(symbols))
        if digits and self._reads_characters:
            found.append(NO_DIGITS)
        return found

    def pieces(self, text: str, limit: int) -> list[list[str]]:
        """Symbols of the table for a text, in runs of about `limit` at most. There is none if nothing can be said."""
        if not self.language:
            return pieces(self._fit(self.split(text))[0], limit)
        runs = []
        for sentence in prose.split_sentences(text, self.language):
            runs += pieces(self._fit(self.split(sentence))[0], limit, written=False)
        comma = self._fit([","])[0]
        return [run if run[-1] in MARKS else run + comma for run in runs]  # as every transcript ended in a mark

    def ids(self, symbols: Iterable[str]) -> list[int]:
        """The ids of the table's symbols, between the start and end tokens. Those take the silence at each end."""
        return [START, *(self._ids[symbol] for symbol in symbols), END]

    def __call__(self, text: str) -> list[int]:
        """The ids of a text."""
        return self.ids(self._fit(self.split(text))[0])

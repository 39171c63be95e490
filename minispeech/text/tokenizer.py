"""The one way from text to token ids, which training and synthesis share."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from ..errors import InputError
from .lexicon import IPA, PLAIN, Lexicon, lower
from .phonemes import espeak, nearest_phonemes, parse_ipa
from .pronounce import MARKS, pronounce, without_accents
from .prose import FULL_STOPS, LEADING, clean, split_sentences, tidy

SPECIAL = ("<pad>", "<s>", "</s>")
START, END = 1, 2
MIN_EXAMPLES = 20  # a symbol that the distinct transcripts hold less often is not learnt well
MAX_LISTED = 30
NO_DIGITS = "a model of characters cannot read digits; write numbers as words, or train with --language"
NUMBER = re.compile(r"(?<!\w)\d")  # the digit of "ni3" is a tone, and may well have been learnt
ARPABET = re.compile(r"(?=.*[A-Z][012])([A-Z]{1,2}[012]?( |$))+")
# The longest start of a text that ends a sentence, else a clause, else a word. Its last character only looks ahead.
CUT = re.compile(rf".*[.!?…！？؟{FULL_STOPS}](?=.)|.*[,;:、，；：،-](?=.)|.* (?=.)|.*(?=.)")
UNCUT = re.compile(rf"(?<![\w'])(?:{LEADING}|dr|st|[^\W\d])\. |[.!?,;:-](?=[!-~])")  # "mr. lee", "3.14"


def speakable(symbols: Iterable[str]) -> bool:
    """Whether there is more than punctuation, spaces and control characters."""
    return any(unicodedata.category(character)[0] not in "PZC" for character in "".join(symbols))


def _listed(symbols: Sequence[str]) -> str:
    return " ".join(map(repr, symbols[:MAX_LISTED])) + (" and more" if symbols[MAX_LISTED:] else "")


def _has_dotless_i(text: str) -> bool:
    """Whether a corpus is written as Turkish is. There ı is over half as common as i; a few names do not count."""
    return len(re.findall("[ıİ]", text)) > len(re.findall("[iI]", text)) / 10


def _plainer(character: str) -> str:
    """What to read for a character that a model has not learnt: a letter without its accent, or a space for a mark."""
    kind = unicodedata.category(character)[0]
    if character == "'" or kind == "C":  # these sit inside a word, which a space would cut in two
        return ""
    return " " if kind in "PS" else without_accents(character)


def _stripped(symbols: list[str]) -> list[str]:
    """Without a space at either end."""
    if symbols[:1] == [" "]:
        symbols = symbols[1:]
    return symbols[:-1] if symbols[-1:] == [" "] else symbols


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
        for word, said in self._entries.items():
            if not phonemes and ARPABET.fullmatch(said):
                raise InputError(f"--lexicon: {word!r} is in ARPAbet; respell it, or with --language write /IPA/")
            if language and IPA.search(said) and not parse_ipa(said, language):
                raise InputError(f"--lexicon: {word!r} has no sounds in {said!r}; write IPA between the slashes")
            if self._reads_characters and re.fullmatch(r"/.+/|.*[ˈˌ].*", said):
                raise InputError(f"--lexicon: {word!r} is in IPA, but the model reads characters; respell it")
        self._adopt(SPECIAL, rare=(), dotless_i=False)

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

        The words of `lexicon` join the config's, and replace them in whatever case. The config may be empty. There is
        no table until `restore` or `learn` gives one.
        """
        reading = (config.get("phonemes", False), config.get("language"))
        if not (phonemes or language):
            phonemes, language = reading
        old = config.get("lexicon", {}) if (phonemes, language) == reading else {}
        new = dict(lexicon or {})
        replaced = set(map(lower, new))
        kept = {word: said for word, said in old.items() if lower(word) not in replaced}
        return cls(phonemes=phonemes, language=language, lexicon=kept | new)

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
        self._adopt(config["symbols"], config["rare_symbols"], config["dotless_i"])

    def check(self, text: str) -> None:
        """Refuse a transcript that espeak cannot read whole: its audio would be trained against the wrong sounds."""
        if self.language and (unread := re.findall("<(.)>", "".join(self.split(text)))):
            raise InputError(
                f"espeak-ng cannot read {_listed(unread)} in {text[:40]!r} with --language {self.language}; respell "
                "such words (Japanese in kana), or train on characters without --language, or on your own --phonemes"
            )

    def learn(self, texts: Iterable[str], *, inherited: Mapping[str, Any] | None = None) -> list[str]:
        """Make the table of symbols from transcripts, and give warnings of what they cannot teach.

        The table keeps the symbols of the `inherited` config, for fine-tuning.
        """
        texts = sorted(set(texts))
        old: set[str] = set()
        learnt = set(" ,." if self.language else "")  # the gaps between words, which even bare transcripts have
        if inherited and bool(inherited["language"]) == bool(self.language):  # the letter e is not the sound e
            old = set(inherited["symbols"]).difference(SPECIAL)
            learnt |= old.difference(inherited["rare_symbols"])
        self._adopt(SPECIAL, rare=(), dotless_i=self._reads_characters and _has_dotless_i("".join(texts)))

        counts: Counter[str] = Counter()
        for text in texts:
            self.check(text)
            counts.update(self.split(text))
        learnt |= {symbol for symbol, count in counts.items() if count >= MIN_EXAMPLES}
        rare = old.union(counts) - learnt
        if self.language:  # a rare phoneme trains the nearest common one, and needs no place in the table
            rare = {symbol for symbol in rare if not nearest_phonemes(symbol, learnt)}
        self._adopt([*SPECIAL, *sorted(learnt.union(rare).difference(SPECIAL))], rare, self._dotless_i)

        warnings = []
        if doubtful := [symbol for symbol in sorted(rare) if self.nearest(symbol) == [symbol] and speakable(symbol)]:
            warnings.append(
                f"the transcripts hold {_listed(doubtful)} under {MIN_EXAMPLES} times each, which is too few to learn "
                "them; add sentences, or start from a trained model with --init"
            )
        if self._reads_characters and (numbers := list(filter(NUMBER.search, texts))):
            warnings.append(f"{len(numbers)} of the transcripts have numbers, such as {numbers[0][:60]!r}: {NO_DIGITS}")
        return warnings

    def _sentences(self, text: str) -> list[list[str]]:
        """The symbols of each sentence. Only espeak needs them apart, so other models get the text as one."""
        if self.language:
            found = split_sentences(clean(text), self.language)
            return [pronounce(sentence.text, self.language, self._lexicon) for sentence in found]
        if self.phonemes:
            stretches = self._lexicon.split(tidy(text))
            return [[symbol for word, said in stretches for symbol in (said or word).split()]]
        respelt = "".join(said or word for word, said in self._lexicon.split(tidy(clean(text))))
        return [list(tidy(lower(respelt.translate(PLAIN), self._dotless_i)))]

    def split(self, text: str) -> list[str]:
        """The text's symbols, whether or not the table has them. A character that espeak cannot read is as "<山>"."""
        return [symbol for sentence in self._sentences(text) for symbol in sentence]

    def _stand_in(self, symbol: str, known: Container[str]) -> list[str] | None:
        if self.phonemes or re.fullmatch("<.>", symbol):
            return None
        if self.language:
            return nearest_phonemes(symbol, known)
        plainer = list(_plainer(symbol))
        return plainer if all(character in known for character in plainer) else None

    def nearest(self, symbol: str) -> list[str] | None:
        """The table's symbols for this one. One that the corpus lacked or barely held gives way to one that it held."""
        if symbol in self._learnt:
            return [symbol]
        stand_in = self._stand_in(symbol, self._learnt)
        if stand_in is not None:
            return stand_in
        return [symbol] if symbol in self._ids else self._stand_in(symbol, self._ids)

    def _fit(self, symbols: Iterable[str]) -> list[str]:
        fitted: list[str] = []
        previous = ""
        for symbol in symbols:
            chosen = self.nearest(symbol) or []
            follows_quote = symbol in MARKS and previous != " "  # a closing quote became a space
            if fitted[-1:] == [" "] and (follows_quote or chosen == [" "]):
                fitted.pop()
            fitted += chosen
            previous = symbol
        return _stripped(fitted)

    def _unread_digits(self, text: str) -> set[str]:
        """The digits of the text that a model of characters has not learnt."""
        symbols = set(self.split(text)) - self._learnt if self._reads_characters else ()
        return {symbol for symbol in symbols if unicodedata.category(symbol).startswith("N")}

    def left_out(self, text: str) -> list[str]:
        """The symbols of a text that a reader would say, and the model will not."""
        lost = self._unread_digits(text)
        for symbol in set(self.split(text)):
            chosen = self.nearest(symbol)
            has_a_name = symbol in "&%‰@#§" or unicodedata.category(symbol[0]).startswith("S")
            if (has_a_name and chosen in (None, [" "])) or (chosen is None and speakable(symbol)):
                lost.add(symbol)
        return sorted(lost)

    def doubts(self, text: str) -> list[str]:
        """What the model cannot read of a text, as warnings with their remedies."""
        if self._unread_digits(text):
            return [NO_DIGITS]
        found = []
        if lost := self.left_out(text):
            found.append(f"left out what the model cannot read: {_listed(lost)}; write it in other words, or --lexicon")
        if rare := sorted(filter(speakable, self._rare.intersection(self._fit(self.split(text))))):
            found.append(f"the corpus barely held {_listed(rare)}, so they may sound wrong; record more of them")
        if self._reads_characters and NUMBER.search("".join(self.split(text))):
            found.append(NO_DIGITS)
        return found

    def pieces(self, text: str, limit: int) -> list[list[str]]:
        """Symbols of the table for a text, in runs of about `limit` at most.

        There is none if nothing can be said, or if a number cannot: "take drops" is worse than silence.
        """
        if self._unread_digits(text):
            return []
        runs = []
        for symbols in map(self._fit, self._sentences(text)):
            line = "".join(symbol if len(symbol) == 1 else "x" for symbol in symbols)  # a character for each symbol
            if self._reads_characters:
                line = UNCUT.sub(lambda joint: "x" * len(joint[0]), line)
            start = 0
            while len(line) - start > limit:
                part, *_ = CUT.findall(line, start, start + limit + 1)
                runs.append(symbols[start : start + len(part)])
                start += len(part)
            runs.append(symbols[start:])
        comma = self._fit([","]) if self.language else []  # there every transcript ended in a mark
        spoken = map(_stripped, filter(speakable, runs))
        return [run if run[-1] in MARKS else run + comma for run in spoken]

    def ids(self, symbols: Iterable[str]) -> list[int]:
        """The ids of the table's symbols, between the start and end tokens. Those take the silence at each end."""
        return [START, *(self._ids[symbol] for symbol in symbols), END]

    def __call__(self, text: str) -> list[int]:
        """The ids of a text."""
        return self.ids(self._fit(self.split(text)))

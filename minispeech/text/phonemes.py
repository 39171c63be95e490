"""Phonemes from espeak-ng, and stand-ins for those that a model has not learnt.

A symbol is one sound with its stress and length, such as `ˈeɪ`, `iː` or `tʃ`. Every token takes at least one frame,
so a stress or length mark with no sound of its own would take frames from its neighbours.
"""

import ctypes
import functools
import re
import threading
import unicodedata
from collections.abc import Container, Iterable, Sequence
from typing import Any

from ..errors import InputError, optional

STRESSES = "ˈˌ"  # primary and secondary
VOWELS = "aeiouyæøœäɐɑɒɔəɘɚɛɜɝɞɤɨɪɯɵɶʉʊʌʏᵻ"
# espeak writes as one phoneme a vowel with the r, l or schwa after it, or with its tone. Apart, each has more examples.
COMPOUND = re.compile(rf"(.*[{VOWELS}].*?)([ɹlɚə]|\d+)")
# In a dictionary's IPA: a stress mark, or a sound with its diacritics.
IPA_SOUND = re.compile(r"[ˈˌ]|(?:tʃ|dʒ|[aeɔ]ɪ|[aoə]ʊ|[^\W\d_ʰ-˿])[ʰ-ˇː-˿\u0300-\u036f]*|\d+")
IPA_SPELLINGS = str.maketrans(
    {"g": "ɡ", "'": "ˈ", ":": "ː", "ʧ": "tʃ", "ʤ": "dʒ", "ɝ": "ɜː", "ɫ": "l", "\u0361": "", "\u032f": ""}
)
# Each sound, then those that can stand in for it, nearest first.
SIMILAR: dict[str, Sequence[str]] = {
    group[0]: group[1:]
    for group in (
        "aɑæʌ äaɑ æaɛ ɐəʌa ɑaɔ ɒɑɔo ʌəɐa əʌɐe ɘə ɚəɜ ɜɚəe eɛɪ ɛeæ iɪ ɪie ᵻɪə ɨɪi oɔʊ ɔoɑ ɤʌo uʊ ʊuo ʉu ɯuʊ ɵəo yui ʏyʊ "
        "øɜe œøɜɛ rɹɾʁ ɹrɾʁ ɾrɹd ʁɹrɾ ʀʁɹr ɽɾr ɻɹr xkh χxk çhʃ ɣɡ ħh ɦh hx ʔt ʕʔ qk ckt ɟɡ ʈt ɖd βbv ɸf ʋvw wvu ʍw "
        "ɥwj ʝj ji θts ðdz ʒʃz ʃs ʂʃ ʐʒ ɕʃ ʑʒ zs ɬl ɭl ʎlj ɲn ɳn ŋn ɴn ɱm ɓb ɗd ɠɡ ʄɟɡ ɢɡ ɧʃx ɫl ɮl ʟl ɺɾl "
        "ɰwɡ ʙb ɝɜɚ ɞɜə ɶœa ʜh ʡʔt ʢʔh ʦts ʣdz ʧʃ ʤʒ"
    ).split()
}
# Mandarin's tones, by their contours or, as plain espeak writes them, by their first digits.
SIMILAR |= {"55": "5", "51": "5", "53": ["51", "5"], "214": "2", "21": ["214", "2"], "22": "21", "33": "1"}
SIMILAR |= {"5": ["55", "51"], "2": ["214"]}
SIMILAR |= {"?": ".", "!": ".", ";": ",", ":": ",", ",": " ", ".": ", "}

MAX_WORD_CHARACTERS = 40  # espeak drops the end of a much longer word, or aborts the process
MAX_DOTS = 20  # in one call; espeak joins "a. b. c." into one word, however long
MAX_PHONEMES = 500  # in one call; espeak drops what lies beyond about a thousand
# espeak reads these scripts only in these languages. In others it names each letter, as in "Chinese letter".
SCRIPTS = {
    "CJK": "cmn yue",
    "HIRAGANA": "ja",
    "KATAKANA": "ja",
    "ARABIC": "ar fa sd ug ur",
    "HEBREW": "he",
    "CYRILLIC": "ba be bg bs cv hr ka kk ky lfn ltg lv mk nog ru sr tt uk uz",
}
# espeak loses the tones that these write, and often the vowel with them: Thai, Burmese and Shan.
LOST_TONES = re.compile("[\u0e48-\u0e4b\u1037\u1038\u1087-\u108a]")
CODE_POINT = re.compile(r"(_ ?_+[^_].*){2}_ ?_")  # as espeak says one: "letter", and a pause before each digit

_LOCK = threading.Lock()  # espeak keeps its state in global variables


@functools.cache
def espeak(language: str) -> Any:
    """espeak-ng, set to a language."""
    loader = optional("espeakng_loader", "text")
    wrapper = optional("phonemizer.backend.espeak.wrapper", "text").EspeakWrapper
    wrapper.set_library(loader.get_library_path())
    wrapper.set_data_path(loader.get_data_path())
    engine = wrapper()
    codes = sorted({voice.language for voice in engine.available_voices()})
    if language not in codes:
        alike = [code for code in codes if code.startswith(language[:2].lower())]
        raise InputError(f"--language {language}: espeak-ng has no such code; choose from {', '.join(alike or codes)}")
    engine.set_voice(language)
    return engine


def _parts(phoneme: str) -> list[str]:
    compound = COMPOUND.fullmatch(phoneme)
    return [*_parts(compound[1]), compound[2]] if compound else [phoneme]


def _ipa(text: str, language: str) -> str:
    """espeak's IPA, with _ between the phonemes of a word."""
    engine = espeak(language)
    with _LOCK:
        ipa = engine.text_to_phonemes(text)
        if not language.startswith("cmn"):
            return ipa
        # IPA has only the first digit of a tone's contour, so 55 and 51 are alike. espeak's own notation has it all.
        notation = b""
        rest = ctypes.pointer(ctypes.c_char_p(text.encode()))
        while rest.contents.value is not None:
            notation += engine._espeak.text_to_phonemes(rest, 1, ord("_") << 8)  # from UTF-8, with that separator
    contours = iter(re.findall(r"(?<!\d)(?:[25]\d+|3[35])", notation.decode()))
    # The rising tone, 35, is written ɜ. With no digit, it stays one symbol with its vowel.
    return re.sub("[25]|ɜ(?!ː)", lambda tone: next(contours, tone[0]), ipa).replace("35", "ɜ")


@functools.lru_cache(maxsize=65536)
def can_read(character: str, language: str) -> bool:
    """Whether espeak says this letter or sign, and neither gives its code point nor garbles the words after it."""
    script, *_ = re.split("[ -]", unicodedata.name(character, ""))
    code, *_ = language.split("-")
    if code not in SCRIPTS.get(script, code).split() or LOST_TONES.match(character):
        return False
    if character.isalpha() and CODE_POINT.search(_ipa(character, language)):
        return False
    alone = phonemize("7 7", language)
    words = phonemize(f"{character} 7 7", language)
    is_sign = unicodedata.category(character) in ("Sm", "Sc", "No") or character in "%‰°§"
    return words[-1:] == alone[-1:] and not (is_sign and words == alone)


@functools.lru_cache(maxsize=4096)  # a corpus is read several times as training starts
def phonemize(clause: str, language: str) -> tuple[tuple[str, ...], ...]:
    """The phonemes of each word of a clause. espeak runs a few short words together, such as "of the"."""
    written = re.findall(rf"\S{{1,{MAX_WORD_CHARACTERS}}}", clause)
    half = len(written) // 2
    is_unsafe = half and clause.count(".") > MAX_DOTS
    ipa = "" if is_unsafe else _ipa(" ".join(written), language)
    if is_unsafe or (half and ipa.count("_") > MAX_PHONEMES):
        return phonemize(" ".join(written[:half]), language) + phonemize(" ".join(written[half:]), language)
    ipa = re.sub(r"\([\w-]+\)|-", "", ipa)  # (en) announces a foreign word, and - an unstressed French one
    ipa = re.sub(r"ɹ_+ɹ", "ɹ", ipa)  # between vowels espeak gives the r to both
    words = (tuple(part for phoneme in word.split("_") if phoneme for part in _parts(phoneme)) for word in ipa.split())
    return tuple(filter(None, words))


def parse_ipa(ipa: str, language: str) -> tuple[str, ...]:
    """A dictionary's IPA as symbols. It marks the stress before the syllable, where espeak marks the vowel."""
    ipa = ipa.translate(IPA_SPELLINGS)
    if language.startswith("en"):
        ipa = ipa.replace("r", "ɹ")
    symbols = []
    stress = ""
    for sound in IPA_SOUND.findall(ipa):
        if sound in STRESSES:
            stress = sound
        elif sound[0] in VOWELS:
            symbols.append(stress + sound)
            stress = ""
        else:
            symbols.append(sound)
    return tuple(symbols)


def _variant(stress: str, sounds: Sequence[str], known: Container[str]) -> list[str] | None:
    """The first of the sounds that is known with any stress or length. Its own stress and length come first."""
    for sound in sounds:
        for length in (sound, f"{sound}ː".removesuffix("ːː")):
            for mark in (stress, "ˌ", "ˈ", ""):
                if mark + length in known:
                    return [mark + length]
    return None


def nearest_phonemes(symbol: str, known: Container[str]) -> list[str] | None:
    """The `known` symbols that sound most like this one, or None if none does.

    In order: the same sound with another stress or length, its parts without diacritics, a similar sound.
    """
    stress = symbol[0] if symbol[0] in STRESSES else ""
    sound = symbol.removeprefix(stress)
    if same := _variant(stress, [sound], known):
        return same
    decomposed = unicodedata.normalize("NFD", sound) if sound not in SIMILAR else sound
    letters = [letter for letter in decomposed if unicodedata.category(letter) in ("Ll", "Lo")]
    if letters and letters != [sound]:
        if "\u0329" in decomposed:  # a syllabic consonant, as at the end of "button"
            letters.insert(0, "ə")
        parts = [nearest_phonemes(letter, known) for letter in [stress + letters[0], *letters[1:]]]
        return [phoneme for part in parts for phoneme in part or ()] if all(parts) else None
    return _variant(stress, SIMILAR.get(sound, ""), known)


def in_phonemes(symbols: Iterable[str], known: Container[str]) -> list[str]:
    """A word or a sentence in the `known` symbols. A sound that is like none of them is dropped."""
    return [own for symbol in symbols for own in nearest_phonemes(symbol, known) or ()]

"""Phonemes from espeak-ng, and stand-ins for those that a model has not learnt.

A symbol is one sound with its stress and length, such as `ˈeɪ`, `iː` or `tʃ`. Every token takes at least one frame,
so a stress or length mark with no sound of its own would take frames from its neighbours.
"""

import functools
import re
import threading
import unicodedata
from collections.abc import Container, Iterator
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
SIMILAR = {
    group[0]: group[1:]
    for group in (
        "aɑæʌ äaɑ æaɛ ɐəʌa ɑaɔ ɒɑɔo ʌəɐa əʌɐe ɘə ɚəɜ ɜɚəe eɛɪ ɛeæ iɪ ɪie ᵻɪə ɨɪi oɔʊ ɔoɑ ɤʌo uʊ ʊuo ʉu ɯuʊ ɵəo yui ʏyʊ "
        "øɜe œøɜɛ rɹɾʁ ɹrɾʁ ɾrɹd ʁɹrɾ ʀʁɹr ɽɾr ɻɹr xkh χxk çhʃ ɣɡ ħh ɦh hx ʔt ʕʔ qk ckt ɟɡ ʈt ɖd βbv ɸf ʋvw wvu ʍw "
        "ɥwj ʝj ji θts ðdz ʒʃz ʃs ʂʃ ʐʒ ɕʃ ʑʒ zs ɬl ɭl ʎlj ɲn ɳn ŋn ɴn ɱm"
    ).split()
}
SIMILAR |= {"?": ".", "!": ".", ";": ",", ":": ",", ",": " ", ".": ", "}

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


@functools.lru_cache(maxsize=4096)  # a corpus is read several times as training starts
def phonemize(clause: str, language: str) -> tuple[tuple[str, ...], ...]:
    """The phonemes of each word of a clause. espeak runs a few short words together, such as "of the"."""
    with _LOCK:
        ipa = espeak(language).text_to_phonemes(clause)
    ipa = re.sub(r"\([\w-]+\)|-", "", ipa)  # (en) announces a foreign word, and - an unstressed French one
    ipa = re.sub(r"ɹ_+ɹ", "ɹ", ipa)  # between vowels espeak gives the r to both
    words = (tuple(part for phoneme in word.split("_") if phoneme for part in _parts(phoneme)) for word in ipa.split())
    return tuple(word for word in words if word)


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


def _variants(stress: str, sound: str) -> Iterator[str]:
    """The sound with its own stress and length, then with the others."""
    other_length = sound.removesuffix("ː") if sound.endswith("ː") else sound + "ː"
    for length in (sound, other_length):
        for mark in (stress, "ˌ", "ˈ", ""):
            yield mark + length


def nearest_phonemes(symbol: str, known: Container[str]) -> list[str] | None:
    """The `known` symbols that sound most like this one, or None if none does.

    In order: the same sound with another stress or length, its parts without diacritics, a similar sound.
    """
    stress = symbol[0] if symbol[0] in STRESSES else ""
    sound = symbol.removeprefix(stress)
    if same := next((variant for variant in _variants(stress, sound) if variant in known), None):
        return [same]
    decomposed = unicodedata.normalize("NFD", sound) if sound not in SIMILAR else sound
    letters = [letter for letter in decomposed if unicodedata.category(letter) in ("Ll", "Lo")]
    if letters and letters != [sound]:
        if "\u0329" in decomposed:  # a syllabic consonant, as at the end of "button"
            letters.insert(0, "ə")
        parts = [nearest_phonemes(letter, known) for letter in [stress + letters[0], *letters[1:]]]
        return [phoneme for part in parts for phoneme in part or ()] if all(parts) else None
    similar = (variant for other in SIMILAR.get(sound, "") for variant in _variants(stress, other))
    return next(([variant] for variant in similar if variant in known), None)

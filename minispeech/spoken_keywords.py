"""A keyword in voices that nobody recorded: the shipped ones say it in many ways, and say words that sound like it.

Variety matters more than quality. A detector that has heard one pronunciation at one pace misses most people. So each
clip draws an accent and some changed sounds, and has its own length for every sound, its own pitch and its own
neighbouring words. The pronunciations come from the keyword's text, or else from what the base hears in its recordings.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten

import numpy as np
import torch
from numpy.random import Generator

from . import checkpoint, pretrained
from .data.cache import cached
from .data.clips import Clips, hold_out, voice
from .data.corpus import Corpus, Utterance
from .data.kws.alignment import transcribe
from .data.kws.frontend import RATE
from .data.kws.recordings import HELD_OUT, MARGIN, Sounds, at_unit_level
from .data.reading import Listener, align
from .errors import InputError, say, warn
from .models.diffspeech import FastSpeech
from .text import Tokenizer
from .text.phonemes import STRESSES, VOWELS, in_phonemes
from .text.pronounce import MARKS
from .vocode import Vocoder

Word = list[str]  # phonemes, with a space between the words of a phrase

VOICES = pretrained.WEIGHTS / pretrained.SHIPPED["tts"]
CLIPS = {"keywords": 600, "near misses": 300}  # for each keyword
SAFE_SOUNDS, MAX_SOUNDS = 6, 24  # ordinary speech is full of shorter words, and a longer one takes over 2 s
LISTED_CHARACTERS = 250  # of the pronunciations, for the user to check
CHECKED_RECORDINGS = 20
MAX_COST = 2.5  # nats a phoneme: recordings that fit a keyword's text worse say something else

# Pronunciation.
ACCENTS = ("en-us", "en-us-nyc", "en-gb", "en-gb-x-rp", "en-gb-scotland", "en-029")  # espeak's, beside --language
VARIANTS = {  # what people say in place of a symbol; a + joins two sounds
    # In careful speech, vowels are not reduced, t is no flap, and words may have a pause between them.
    "ə": "ˌɑː ˌʌ ˌɛ ˌɔ", "ɐ": "ˌæ ˌɑː ˌɛ ˌʌ", "ᵻ": "ˌɪ ˌɛ ˌiː", "ɪ": "ˌɪ ˌiː", "ɚ": "ˌɜː ˌɔː+ɹ ˌɛ+ɹ ˌɑː+ɹ",
    "ɾ": "t t d", " ": ", , , ,",
    # Learners tap their r, do not aspirate their stops, and merge sounds that their own language lacks.
    "ɹ": "ɾ ɾ", "p": "b", "t": "d", "k": "ɡ", "v": "w b", "w": "v", "θ": "t s", "ð": "d z", "z": "s", "dʒ": "ʒ",
    "ˈɪ": "ˈiː ˈɛ", "ˈiː": "ˈɪ", "ˈɛ": "ˈæ ˈeɪ", "ˈæ": "ˈɛ ˈɑː", "ˈʌ": "ˈɑː", "ˈɑː": "ˈɔː", "ˈuː": "ˈʊ", "ˈʊ": "ˈuː",
}  # fmt: skip
VARIANT_CHANCE = 0.09  # of each entry
HALF_CHANCE = 0.25  # that a near miss is half of the word,
CHANGED_SHARE = (0.25, 0.6)  # or else has this many of its sounds changed

# Delivery.
NEIGHBOURS = [  # words that may come before or after: so, turn, play, what, open, and, call, show, is, make
    word.split() for word in "s ˈoʊ,t ˈɜː n,p l ˈeɪ,w ˈʌ t,ˈoʊ p ə n,æ n d,k ˈɔː l,ʃ ˈoʊ,ɪ z,m ˈeɪ k".split(",")
]
NEIGHBOUR_CHANCE = 0.25  # on each side
SPEEDS = (0.7, 1.2)
LENGTH_SPREAD = 0.25  # the deviation of the log of each sound's length
FIRST_SPEED = 1.8  # the voices draw out the first sound after a pause,
LAST_SPEEDS = (0.55, 1.1)  # whereas people draw out the last ones
SEMITONES = (-3, 6)
RISES = (-0.6, 1.0)  # of the last syllable, where a question has 1


def add_spoken(
    train: Sounds, held: Sounds, keywords: Sequence[str], language: str, lexicon: Mapping[str, str], cache: Path | None
) -> None:
    """Add synthetic clips of each keyword and of its near misses. `lexicon` maps words to respellings or IPA."""
    voices = Voices()
    for index, (keyword, recordings) in enumerate(zip(keywords, train.positives, strict=True)):
        if recordings and not find_spec("phonemizer"):
            warn(f"{keyword!r}: going by its recordings' sounds; with the [text] extra, fewer people are missed")
            words = transcribe(recordings)
        elif recordings and not is_said(keyword, recordings, Tokenizer(language=language, lexicon=lexicon)):
            warn(f"{keyword!r} is not what its recordings say, so going by their sounds; see --lexicon and --language")
            words = transcribe(recordings)
        else:
            words = pronounce(keyword, language, lexicon)
        words = [in_phonemes(word, voices.symbols) for word in words]
        spelt = dict.fromkeys(f"/{''.join(word)}/" for word in words)
        say(f"{keyword!r}: listening for {shorten(', '.join(spelt), LISTED_CHARACTERS)}")

        clips = voices.clips(words, "keywords", cache)
        train.spoken[index], held.spoken[index] = hold_out(clips, HELD_OUT["positives"], voice)
        train.near_misses.append(voices.clips(words, "near misses", cache))


def pronounce(keyword: str, language: str, lexicon: Mapping[str, str]) -> list[Word]:
    """A keyword's phonemes in its language, and then in each accent if that is English."""
    accents = [language, *ACCENTS] if language.startswith("en") else [language]
    readers = [Tokenizer(language=accent, lexicon=lexicon) for accent in accents]
    readers[0].check(keyword)
    words = [[symbol for symbol in reader.split(keyword) if symbol not in MARKS] for reader in readers]
    n_sounds = len(words[0]) - words[0].count(" ")
    if not 1 < n_sounds <= MAX_SOUNDS:
        raise InputError(f"--keywords {keyword!r}: has {n_sounds} sounds; give a word or phrase of 2 to {MAX_SOUNDS}")
    if n_sounds < SAFE_SOUNDS:
        warn(f"{keyword!r} is too short to be a safe wake word, with {n_sounds} sounds; put a word such as 'hey' first")
    return words


def is_said(keyword: str, recordings: Clips, tokenizer: Tokenizer) -> bool:
    """Whether the shipped base hears a keyword's text in the clearer of its recordings."""
    listener = Listener(tokenizer)
    heard = [listener.hear_with_text(u, keyword) for u in recordings.utterances[:CHECKED_RECORDINGS]]
    costs = [align(odds, phonemes, anywhere=False)[1] / len(phonemes) for odds, phonemes in heard]
    return bool(np.quantile(costs, 0.25) < MAX_COST)


def is_vowel(symbol: str) -> bool:
    return symbol.lstrip(STRESSES)[0] in VOWELS


class Voices:
    """The shipped voices. They take phonemes, and so need no espeak."""

    def __init__(self) -> None:
        state = checkpoint.load(VOICES)
        self._model = checkpoint.build_model(FastSpeech, state, VOICES)
        self._vocoder = Vocoder()
        self.symbols = state["config"]["symbols"]
        self._speakers = state["config"]["speakers"]

    def clips(self, words: list[Word], kind: str, cache: Path | None) -> Clips:
        """Of these pronunciations, either kind of CLIPS."""
        speakers = np.resize(self._speakers, CLIPS[kind]).tolist()
        name = "".join(words[0])
        utterances = [Utterance(f"{name} {kind} {index}", VOICES, speaker) for index, speaker in enumerate(speakers)]
        corpus = Corpus(Path(f"synthetic {kind}"), utterances, {"the shipped voices"})
        return cached(corpus, partial(self._clip, words, kind), {"task": kind, "words": words}, RATE, cache)

    def _clip(self, words: list[Word], kind: str, utterance: Utterance) -> np.ndarray:
        rng = np.random.default_rng([*utterance.name.encode()])
        word: Word = []
        for symbol in words[rng.integers(len(words))]:
            variants = VARIANTS.get(symbol, "").split()
            word += rng.choice(variants).split("+") if rng.random() < VARIANT_CHANCE * len(variants) else [symbol]
        if kind == "near misses":
            word = self.near_miss(word, rng)
        return self.speak(word, self._speakers.index(utterance.speaker), rng)

    def near_miss(self, word: Word, rng: Generator) -> Word:
        """Either half of the word; or the word with a run of its sounds changed to others, vowel for vowel."""
        if len(word) >= SAFE_SOUNDS and rng.random() < HALF_CHANCE:
            half = len(word) // 2
            return word[half:] if rng.integers(2) else word[: half + 1]
        count = math.ceil(rng.uniform(*CHANGED_SHARE) * len(word))
        start = np.clip(rng.integers(len(word)) - count // 2, 0, len(word) - count)
        others = [symbol for symbol in self.symbols if symbol[0].isalpha() and symbol not in word]
        changed = [
            rng.choice([other for other in others if is_vowel(other) == is_vowel(symbol)])
            for symbol in word[start : start + count]
        ]
        return word[:start] + changed + word[start + count :]

    def speak(self, word: Word, speaker: int, rng: Generator) -> np.ndarray:
        """A wave of the word, with MARGIN on both sides, which other words may fill."""
        first, second = rng.integers(len(NEIGHBOURS), size=2)
        before = ["<s>", *NEIGHBOURS[first], " "] if rng.random() < NEIGHBOUR_CHANCE else ["<s>"]
        after = [" ", *NEIGHBOURS[second]] if rng.random() < NEIGHBOUR_CHANCE else []
        tokens = torch.tensor([[*map(self.symbols.index, [*before, *word, *after, ".", "</s>"])]])  # (1, N)

        speeds = rng.uniform(*SPEEDS) * rng.lognormal(0, LENGTH_SPREAD, tokens.shape[1])
        speeds[1] *= FIRST_SPEED
        speeds[-4:] *= rng.uniform(*LAST_SPEEDS)  # two sounds, the full stop and the end token
        speech = self._model.generate(
            tokens, tokens.count_nonzero(1), torch.tensor([speaker]), speed=torch.tensor(speeds).float(),
            semitones=rng.uniform(*SEMITONES), rise=rng.uniform(*RISES),
        )  # fmt: skip
        wave = self._vocoder.from_mel(speech.mels[0], check=False)
        frames = np.searchsorted(speech.path[0].numpy(), [len(before), len(before) + len(word)])
        start, end = frames * self._vocoder.settings.hop
        return at_unit_level(np.pad(wave, MARGIN)[start : end + 2 * MARGIN])

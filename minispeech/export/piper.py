"""A FastSpeech model and its vocoder as one ONNX graph, from phoneme ids to samples: a voice that Piper loads.

Axes: P code points, S spellings, L the longest spelling, N tokens, T frames.
"""

import json
import locale
import math
import string
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..checkpoint import replacing
from ..errors import InputError, left_out
from ..models.diffspeech import FastSpeech
from ..synthesize import Synthesizer
from ..text import Tokenizer
from ..text.phonemes import SIMILAR, STRESSES, espeak
from ..text.pronounce import MARKS
from ..text.prose import rises
from ..text.tokenizer import END, START
from ..vocode import Vocoder
from . import Complex, irfft, rfft, trace

# Piper sends espeak's phonemes a code point at a time: ^ first, $ last, and _ between. Each one's id is its place here.
IPA_BLOCKS = map(chr, range(0x250, 0x370))  # letters, modifiers and diacritics
CODE_POINTS = [*"_^$ \"'()-#X↓↑æðøħŋœβεθχᵻⱱǀǁǂǃ", *MARKS, *string.ascii_lowercase, *string.digits, *IPA_BLOCKS]
SOUND_ENDINGS = ("", "ː", "\u0329")  # long, and syllabic
# How espeak begins what, when, where, which, why, who and how. A question that opens with one does not rise.
WH_WORDS = "wˌʌt wˈʌt wˌɒt wˈɒt wˌɛn wˈɛn wˌɛɹ wˈɛɹ wˌeə wˈeə wˌɪt wˈɪt wˌaɪ wˈaɪ hˌuː hˈuː hˌaʊ hˈaʊ"
MATCHING_PASSES = 4  # an even number can keep a sound too many, and never loses one
LONGEST = 10_000_000  # tokens or frames
FIRST_SPEAKER = torch.tensor([0])
OLDEST_TORCH = "2.13"  # 2.10 cannot trace these lengths, which depend on the data


# From Piper's phonemes to our tokens


def spellings(tokenizer: Tokenizer) -> dict[str, list[int]]:
    """Runs of code points, and the tokens that each stands for. A sound that the model lacks gets its stand-in."""

    def tokens(symbol: str) -> list[int]:
        return [tokenizer.symbols.index(known) for known in tokenizer.nearest(symbol) or ()]

    sounds = {sound + ending for sound in SIMILAR for ending in SOUND_ENDINGS}
    sounds.update(symbol.lstrip(STRESSES) for symbol in tokenizer.symbols)
    table = {stress + sound: tokens(stress + sound) for sound in sorted(sounds) for stress in ("", *STRESSES)}
    table |= {"^": [START], "ɹɹ": tokens("ɹ")}  # between vowels espeak gives the r to both
    for gap in ("", " "):  # a mark takes the place of the space after it, and a sentence ends in one
        table[f"{gap}$"] = [*tokens("."), END]
        for mark in MARKS:
            table |= {f"{mark}{gap}": tokens(mark), f"{mark}{gap}$": [*tokens(mark), END]}
    decomposed = {unicodedata.normalize("NFD", spelling): ids for spelling, ids in table.items() if ids}
    return {spelling: ids for spelling, ids in decomposed.items() if set(spelling).issubset(CODE_POINTS)}


def _rows(rows: Iterable[Iterable[int]]) -> Tensor:
    return pad_sequence([torch.tensor([*row]) for row in rows], batch_first=True)


def _ids(spelling: str) -> Iterable[int]:
    return map(CODE_POINTS.index, spelling)


class Respeller:
    """Reads Piper's ids by the longest spelling that matches. Any other diacritic is dropped."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        table = spellings(tokenizer) | {"_": [0]}  # its id is 0, as the padding's is, so it matches anything
        ordered = sorted(table, key=len, reverse=True)
        self.spellings = _rows(map(_ids, ordered))  # (S, L)
        self.lengths = self.spellings.count_nonzero(1)
        self.tokens = _rows(table[spelling] for spelling in ordered)  # (S, the most tokens)
        self.wh_words = _rows(map(_ids, WH_WORDS.split()))
        self.questions_rise = rises("Yes?", tokenizer.language)

    def __call__(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """(1, ids) -> our tokens (1, N), and whether the sentence ends on a rising pitch."""
        points = ids[ids > 0]  # (P,), without the pads
        longest = self.spellings.shape[1]
        ahead = F.pad(points, (0, longest - 1)).unfold(0, longest, 1)  # (P, L)
        differences = (ahead.unsqueeze(1) - self.spellings) * self.spellings  # (P, S, L), and 0 past a spelling's end
        best = differences.any(2).float().argmin(1)  # (P,): the first that matches

        # A spelling counts unless it starts inside one that counts.
        place = torch.arange(points.shape[0])
        distances = place.unsqueeze(1) - place  # (P, P)
        is_inside = (distances > 0) & (distances < self.lengths[best])
        counts = points.bool()
        for _ in range(MATCHING_PASSES):
            counts = ~(is_inside & counts).any(1)
        tokens = self.tokens[best] * counts.unsqueeze(1)

        is_question = (points == CODE_POINTS.index("?")).any()
        is_yes_or_no = (ahead[1, :4] != self.wh_words).any(1).all()  # after the ^
        return tokens[tokens > 0].unsqueeze(0), is_question & is_yes_or_no & self.questions_rise


# The voice


def unfold(x: Tensor, _last_axis: int, size: int, step: int) -> Tensor:
    """Frames of a wave, copied in runs and not a sample at a time."""
    run = math.gcd(size, step)
    *batch, length = x.shape
    firsts = torch.arange(0, length - size + 1, step).unsqueeze(1) + torch.arange(0, size, run)  # (frames, runs)
    runs = x.reshape(*batch, -1, run).index_select(-2, firsts.flatten() // run)
    return runs.view(*batch, -1, size)


class Voice(nn.Module):
    """Piper's inputs -> samples (1, 1, samples). Of its three scales only the second, of length, has a use here."""

    def __init__(self, synthesizer: Synthesizer, vocoder: Vocoder) -> None:
        super().__init__()
        self.respell = Respeller(synthesizer.tokenizer)
        self.model = synthesizer.model
        self.model.decoder.register_forward_pre_hook(lambda _, inputs: _promise_length(inputs[0]))  # of the frames
        self.vocoder = vocoder
        self.source_filter = vocoder.model  # so that its weights are this module's

    def forward(self, ids: Tensor, _lengths: Tensor, scales: Tensor, speaker: Tensor = FIRST_SPEAKER) -> Tensor:
        tokens, rise = self.respell(ids)
        _promise_length(tokens)
        speech = self.model.generate(tokens, tokens.count_nonzero(1), speaker, speed=1 / scales[1], rise=rise)
        _, n_frames, _ = speech.mels.shape

        settings = self.vocoder.settings
        mel = speech.mels * math.log(settings.log_base)
        no_pitch = torch.zeros(1, n_frames)  # so the vocoder finds it in the mel, as in `Synthesizer`
        noise = torch.randn(1, (n_frames - 1) * settings.hop)
        with (
            patch.multiple(torch.fft, rfft=rfft, irfft=irfft),
            patch.object(torch, "complex", Complex),
            patch.object(Tensor, "unfold", unfold),
        ):
            block = self.vocoder.block(mel, no_pitch, noise, smooth=True)
        return block.wave.unsqueeze(1)


def _promise_length(x: Tensor) -> None:
    """Tracing must be told the range of a length that depends on the data. There is a start, a mark and an end."""
    length = x.shape[1]
    torch._check(length >= 3)
    torch._check(length < LONGEST)


@torch.no_grad()
def export(path: str | Path, out: str | Path, vocoder: str | Path = "shipped") -> None:
    """Write a FastSpeech checkpoint as the graph `out`, NAME.onnx, and its settings as NAME.onnx.json."""
    synthesizer = Synthesizer(path, vocoder=vocoder)
    language = synthesizer.language
    if type(synthesizer.model) is not FastSpeech:
        raise InputError(f"{path}: this model speaks in a loop, which a graph cannot; train with --model fastspeech")
    if not language or language.startswith("cmn"):  # Piper's espeak writes two of its tones alike
        raise InputError(f"{path}: Piper sends espeak's phonemes; train with --language, and not Mandarin")
    if torch.__version__ < OLDEST_TORCH:
        raise InputError(f"exporting a voice needs torch {OLDEST_TORCH} or later, and this is {torch.__version__}")
    if synthesizer.tokenizer.config()["lexicon"]:
        left_out(f"{path}: Piper does not use its lexicon; give Piper such a word as [[ phonemes ]]")

    speakers: dict[Any, int] = {name: index for index, name in enumerate(synthesizer.speakers)}
    n_speakers = len(speakers)
    espeak_voice = Path(espeak(language).voice.identifier).name.lower()  # Piper chooses it by its file's name
    code = locale.normalize("_".join(language.split("-")[:2])).partition(".")[0]  # such as en_US
    config = {
        "dataset": Path(out).stem,
        "audio": {"sample_rate": synthesizer.rate},
        "espeak": {"voice": espeak_voice},
        "language": {"code": code},
        "inference": {"noise_scale": 0.0, "length_scale": 1.0, "noise_w": 0.0},
        "phoneme_type": "espeak",
        "num_symbols": len(CODE_POINTS),
        "phoneme_id_map": {point: [index] for index, point in enumerate(CODE_POINTS)},
        "num_speakers": n_speakers,
        "speaker_id_map": speakers,
        "default_speaker_id": speakers.get(synthesizer.default_speaker, 0),
    }
    for_sherpa = {
        "model_type": "vits",
        "comment": "piper",
        "has_espeak": "1",
        "language": code,
        "voice": espeak_voice,
        "n_speakers": f"{n_speakers}",
        "sample_rate": f"{synthesizer.rate}",
    }

    ids = torch.arange(len(CODE_POINTS)).unsqueeze(0)
    inputs = {"input": ids, "input_lengths": ids.count_nonzero(1), "scales": torch.ones(3)}
    if n_speakers > 1:
        inputs["sid"] = FIRST_SPEAKER
    any_length = torch.export.ShapesCollection()
    any_length[ids] = {1: torch.export.Dim.DYNAMIC}
    graph = trace(Voice(synthesizer, Vocoder(vocoder)), inputs, ["output"], for_sherpa, dynamic_shapes=any_length)
    with replacing(out) as graph_file, replacing(f"{out}.json") as config_file:
        graph_file.write_bytes(graph)
        config_file.write_text(json.dumps(config, indent=1))

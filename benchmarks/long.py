"""Long recordings: python -m benchmarks.long CORPUS CHECKPOINT... (Linux only)

For each checkpoint, the peak memory and CPU time of its command on 3 and 30 minutes. For separation, also two minutes
of each pair of the corpus's first four speakers: talking at once, against the same audio separated piece by piece; and
in a conversation of turns with some overlap, whose diarisation error pyannote.metrics gives.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from pyannote.core import Annotation, Segment, Timeline
from pyannote.metrics.diarization import DiarizationErrorRate

from benchmarks.runs import report
from minispeech import audio, diarize, pretrained
from minispeech.convert import Converter
from minispeech.data.corpus import read_corpus
from minispeech.metrics import si_sdr, si_sdr_improvement
from minispeech.separate import Separator

COMMANDS = dict(cpc="encode", dcnet="separate", kws="spot", vocoder="vocode", vc="convert")
ERRORS = ("missed detection", "false alarm", "confusion")
COST_RATE = 16000
N_VOICES = 4
VOICE_S = 120
VOICE_RMS = 0.04
WINDOW_S = 4
PAUSE_S = 6
TURN_RANGE_S = (2.5, 8.0)
GAP_RANGE_S = (-1.0, 0.5)  # from the end of a turn to the start of the next; below 0 they overlap
MONOLOGUE_S = 30
COLLAR_S = 0.5  # round each change in the reference, which is not scored: 0.25 s on each side, as NIST has it

# A child's peak counts what its parent held, so this small process stands in between.
PEAK_OF_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def voices(corpus: Path, rate: int) -> list[np.ndarray]:
    """Two minutes of each of the first four speakers, at one level."""
    found: dict[str, np.ndarray] = {}
    for utterance in read_corpus(corpus).utterances:
        wave = found.get(utterance.speaker, np.zeros(0, np.float32))
        is_wanted = utterance.speaker in found or len(found) < N_VOICES
        if is_wanted and len(wave) < VOICE_S * rate:
            found[utterance.speaker] = np.concatenate([wave, audio.read(utterance.path, rate)[0]])
    return [VOICE_RMS * np.resize(wave, VOICE_S * rate) / wave.std() for wave in found.values()]


def cost(name: str, model: Path, wave: np.ndarray) -> dict[str, float]:
    """The CPU time and peak memory of the command `name` on a wave."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "long.wav")
        audio.write(path, wave, COST_RATE)
        command = [sys.executable, "-m", "minispeech", name, str(model), str(path)]
        if name != "spot":
            command += ["--out", f"{folder}/out"]
        if name == "convert":
            command += ["--speaker", Converter(model).speakers[0]]
        printed = subprocess.check_output([sys.executable, "-c", PEAK_OF_CHILD, *command], stderr=subprocess.DEVNULL)
    *_, cpu_seconds, peak_kb = printed.split()
    return dict(cpu_seconds=float(cpu_seconds), peak_mb=int(peak_kb) // 1024)


def is_swapped(outputs: np.ndarray, sources: np.ndarray) -> bool:
    """Whether two outputs agree better with the two sources in the other order."""
    return bool(np.vdot(outputs[::-1], sources) > np.vdot(outputs, sources))


def gain_db(outputs: np.ndarray, sources: np.ndarray) -> float:
    """The SI-SDR improvement of the outputs in the order given."""
    pairs = zip(outputs, sources, strict=True)
    return float(np.mean([si_sdr(output, source) - si_sdr(sources.sum(0), source) for output, source in pairs]))


def long_mixture(separator: Separator, sources: np.ndarray) -> dict[str, float]:
    """Mean SI-SDR improvements over 4 s windows, and changes of the better order from one window to the next."""
    rate = separator.rate
    window = WINDOW_S * rate
    mixture = sources.sum(0)
    whole = separator(mixture, rate)
    spans = [slice(start, start + window) for start in range(0, len(mixture), window)]
    orders = (whole, whole[::-1])
    gains = np.array([[gain_db(outputs[:, span], sources[:, span]) for outputs in orders] for span in spans])
    apart = [si_sdr_improvement(separator(mixture[span], rate), sources[:, span]) for span in spans]

    half = len(mixture) // 2
    paused = separator(np.insert(mixture, half, np.zeros(PAUSE_S * rate)), rate)
    paused = np.delete(paused, np.s_[half : half + PAUSE_S * rate], 1)
    before = is_swapped(paused[:, half - window : half], sources[:, half - window : half])
    after = is_swapped(paused[:, half : half + window], sources[:, half : half + window])
    return dict(
        piece_by_piece_db=float(np.mean(apart)),
        whole_db=gains.max(1).mean(),
        whole_in_one_order_db=gains.mean(0).max(),
        swaps=int(np.count_nonzero(np.diff(gains.argmax(1)))),
        swaps_across_6_s_of_silence=before != after,
    )


def turns(n_samples: int, rate: int) -> list[slice]:
    """Seeded spans in which two speakers talk, first one and then the other."""
    rng = np.random.default_rng(0)
    spans = []
    start = 0
    while start + TURN_RANGE_S[1] * rate <= n_samples:
        end = start + int(rng.uniform(*TURN_RANGE_S) * rate)
        spans.append(slice(start, end))
        start = end + int(rng.uniform(*GAP_RANGE_S) * rate)
    return spans


def diarization_error(outputs: np.ndarray, spans: list[slice], rate: int) -> dict[str, float]:
    """The error rate and its parts, as shares of the speech. The reference is the turns, with the pauses in them."""
    diarizer = diarize.Diarizer(rate)
    for _ in diarizer.listen([outputs.T]):
        pass
    found, reference = Annotation(), Annotation()
    for start_s, end_s, speaker in diarizer.turns():
        found[Segment(start_s, end_s), speaker] = speaker
    for index, span in enumerate(spans):
        reference[Segment(span.start / rate, span.stop / rate)] = index % 2
    whole = Timeline([Segment(0, outputs.shape[1] / rate)])
    seconds = DiarizationErrorRate(collar=COLLAR_S)(reference, found, uem=whole, detailed=True)
    parts = {name.split()[0]: seconds[name] / seconds["total"] for name in ERRORS}
    return {"diarization_error": sum(parts.values()), **parts}


def conversation(separator: Separator, speech: np.ndarray) -> dict[str, float]:
    """Two voices (2, samples) in turns: the improvement in one order, and where the stretches of one voice go.

    `in_one_output` is the share of such a stretch's energy in its louder output, and `in_own_output` the share in its
    speaker's; both are means over the turns. `monologue_in_one_output` is for a recording of one voice alone.
    """
    rate = separator.rate
    spans = turns(speech.shape[1], rate)
    is_talking = np.zeros(speech.shape, bool)
    for index, span in enumerate(spans):
        is_talking[index % 2, span] = True
    sources = speech * is_talking
    outputs = separator(sources.sum(0), rate)
    if is_swapped(outputs, sources):
        outputs = outputs[::-1]

    is_alone = is_talking.sum(0) == 1
    energies = np.array([np.square(outputs[:, span] * is_alone[span]).sum(1) for span in spans])  # (turns, outputs)
    shares = energies / energies.sum(1, keepdims=True)
    own_shares = np.array([row[index % 2] for index, row in enumerate(shares)])
    monologue = np.square(separator(speech[0, : MONOLOGUE_S * rate], rate)).sum(1)
    return dict(
        conversation_db=gain_db(outputs, sources),
        in_one_output=shares.max(1).mean(),
        in_own_output=own_shares.mean(),
        turns=len(spans),
        turns_in_the_other_output=int(np.count_nonzero(own_shares < 0.5)),
        monologue_in_one_output=monologue.max() / monologue.sum(),
        **diarization_error(outputs, spans, rate),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="single speakers that the models have not heard")
    parser.add_argument("checkpoints", type=Path, nargs="+", help="of any task but text to speech")
    parser.add_argument("--task", choices=COMMANDS, help="which model is meant by the word shipped")
    args = parser.parse_args()
    mixture = np.sum(voices(args.corpus, COST_RATE)[:2], 0)
    for path in args.checkpoints:
        name = COMMANDS[pretrained.load(path, args.task)["task"]]
        for minutes in (3, 30):
            wave = np.resize(mixture, minutes * 60 * COST_RATE)
            report(command=name, minutes=minutes, **cost(name, path, wave))
        if name != "separate":
            continue
        separator = Separator(path)
        for pair in itertools.combinations(voices(args.corpus, separator.rate), 2):
            scores = long_mixture(separator, np.stack(pair)) | conversation(separator, np.stack(pair))
            report(**{key: float(value) for key, value in scores.items()})


if __name__ == "__main__":
    main()

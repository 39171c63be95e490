"""DFSMN (Zhang et al. 2018): learn to spot a keyword, by labelling each frame as a part of it or as filler.

Copy this file, minispeech/models/dfsmn.py and minispeech/features.py to one folder. WORDS is laid out as Speech
Commands is: a folder for each word, of 16 kHz recordings of that word alone. One of them is KEYWORD. At the end it
says how often the keyword is found in recordings that were left out of training.

    python dfsmn_example.py WORDS KEYWORD --steps 2000
"""

import argparse
import random
from pathlib import Path

import soundfile as sf
import torch
from dfsmn import DFSMN, PRESETS, frame_loss, keyword_scores
from features import MelSettings, log_mel

MEL = MelSettings(rate=16000, n_fft=1024, window=640, hop=320, n_mels=40)  # 40 ms, every 20 ms
N_STATES = 4  # the keyword's parts, which are classes 1 to 4; class 0 is filler
WORD_NEPERS = 2.5  # a word lasts while its level is within this of its peak: 22 dB
THRESHOLD = 0.5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("words", type=Path)
parser.add_argument("keyword")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--batch-size", type=int, default=32, help="recordings in a batch")
args = parser.parse_args()
torch.manual_seed(0)
random.seed(0)


def read(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """A recording's features (T, 120) and labels (T,), 25 a second. Each frame holds three frames of the mel."""
    wave, rate = sf.read(path, dtype="float32", always_2d=True)
    if rate != MEL.rate:
        parser.error(f"{path}: {rate} Hz; convert it to {MEL.rate}")
    features = log_mel(wave.mean(1), MEL).unfold(0, size=3, step=2).flatten(1)
    labels = torch.zeros(len(features), dtype=torch.long)
    if path.parent.name == args.keyword:
        # With no aligner, the loud part of the recording is shared equally among the states.
        level = features.logsumexp(1)
        first, last = torch.nonzero(level > level.max() - WORD_NEPERS).aminmax()
        length = last + 1 - first
        labels[first : last + 1] = 1 + torch.arange(length) * N_STATES // length
    return features, labels


# Data: every tenth recording is kept for the end.
paths = sorted(p for p in args.words.glob("*/*") if p.suffix in (".wav", ".flac", ".ogg"))
words = {path.parent.name for path in paths}
if args.keyword not in words or len(words) < 2:
    parser.error(f"{args.words}: give a folder named {args.keyword}, and folders of other words")
held_out = paths[::10]
train = [read(path) for index, path in enumerate(paths) if index % 10]

# Model: the sizes of ModelScope's keyword model. It standardises its input.
model = DFSMN(n_features=120, n_classes=1 + N_STATES, **PRESETS["paper"])
model.standardize(torch.cat([features for features, _ in train]))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for step in range(1, args.steps + 1):
    # The recordings are joined into one stream, as in use, so a word is heard after any other.
    features, labels = map(torch.cat, zip(*random.choices(train, k=args.batch_size), strict=True))
    logits = model(features[None, :, None])  # (1 stream, T, 1 microphone, 120) -> (1, T, classes)
    loss = frame_loss(logits, labels[None])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}  loss {loss.item():.3f}")

# Use: the keyword's score is high where its states are likely, one after another. Each recording follows another word.
before = next(features for features, labels in train if not labels.any())
fired = {word: [] for word in sorted({path.parent.name for path in held_out})}
for path in held_out:
    features = torch.cat([before, read(path)[0], before])
    with torch.no_grad():
        (logits,) = model.eval()(features[None, :, None])
    scores, _ = keyword_scores(logits.log_softmax(1), N_STATES)  # (T, 1 keyword)
    fired[path.parent.name].append(scores.max().item() > THRESHOLD)
for word, results in fired.items():
    print(f"{word}: {args.keyword} is heard in {sum(results)} of {len(results)} recordings")

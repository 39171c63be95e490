"""Deep clustering (Hershey et al. 2016): learn to pull two voices apart.

Copy this file and minispeech/models/dcnet.py to one folder. SPEECH holds a folder of 16 kHz recordings for each
speaker. The new folder OUT gets a mixture of two speakers who were left out of training, and the two estimates.

    python dcnet_example.py SPEECH OUT --steps 5000
"""

import argparse
import random
from pathlib import Path

import soundfile as sf
import torch
import torch.nn.functional as F
from dcnet import EmbeddingRNN, active_bins, affinity_loss, cluster

RATE = 16000
N_FFT, HOP = 512, 128  # the paper's frames: 32 ms, every 8 ms
N_BINS = 129  # up to 4 kHz, which is all that the paper's audio has
WINDOW = torch.hann_window(N_FFT)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("speech", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, default=5000)
parser.add_argument("--batch-size", type=int, default=8)
args = parser.parse_args()
torch.manual_seed(0)
random.seed(0)


def read_crop(path: Path, samples: int) -> torch.Tensor:
    """(samples,) from anywhere in a recording, in one channel and at a set level. A short one is padded."""
    with sf.SoundFile(path) as file:
        if file.samplerate != RATE:
            parser.error(f"{path}: {file.samplerate} Hz; convert it to {RATE}")
        file.seek(random.randint(0, max(file.frames - samples, 0)))
        wave = torch.from_numpy(file.read(samples, "float32", always_2d=True, fill_value=0)).mean(1)
    return 0.05 * wave / wave.std().clamp(min=0.01)  # a pause stays quiet


def draw_sources(speakers: list[list[Path]], samples: int) -> torch.Tensor:
    """The complex spectra (2, T, F) of two people talking. Their sum is a mixture."""
    waves = [read_crop(random.choice(paths), samples) for paths in random.sample(speakers, 2)]
    spectra = torch.stft(torch.stack(waves), N_FFT, HOP, window=WINDOW, return_complex=True)
    return spectra[:, :N_BINS].mT


def draw_batch(size: int) -> torch.Tensor:
    """Sources (B, 2, T, F), of 100 frames as in the paper."""
    return torch.stack([draw_sources(speakers[2:], 99 * HOP) for _ in range(size)])


def log_magnitude(spectrum: torch.Tensor) -> torch.Tensor:
    return torch.log(spectrum.abs() + 1e-4)


# Data: each speaker's files. The first two speakers are kept for the end.
folders = sorted(args.speech.glob("*"))
speakers = [sorted(p for p in folder.rglob("*") if p.suffix in (".wav", ".flac", ".ogg")) for folder in folders]
speakers = [paths for paths in speakers if paths]
if len(speakers) < 4:
    parser.error(f"{args.speech}: give a folder of recordings for each of four or more speakers")
args.out.mkdir(parents=True)

# Model: a BLSTM a quarter as wide as the paper's. It standardises each bin with the statistics that it is given.
model = EmbeddingRNN(N_BINS, hidden=150, dropout=0.0)
model.std, model.mean = torch.std_mean(log_magnitude(draw_batch(32).sum(1)), (0, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for step in range(1, args.steps + 1):
    sources = draw_batch(args.batch_size)
    mixture = sources.sum(1)  # (B, T, F)
    loudest = sources.abs().argmax(1)  # the labels: whose each bin is
    active = active_bins(mixture.abs())  # silent bins are nobody's

    embeddings = model(log_magnitude(mixture))  # (B, T·F, D)
    loss = affinity_loss(embeddings, loudest, active, n_speakers=2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}  loss {loss.item():.1f}")

# Use: k-means on a new mixture's embeddings gives a mask for each speaker.
mixture = draw_sources(speakers[:2], 4 * RATE).sum(0)  # (T, F)
with torch.no_grad():
    (embeddings,) = model.eval()(log_magnitude(mixture)[None])
masks = cluster(embeddings, active_bins(mixture.abs()), n_speakers=2)  # (2, T, F)
for name, spectrum in ("mixture", mixture), ("speaker1", masks[0] * mixture), ("speaker2", masks[1] * mixture):
    spectrum = F.pad(spectrum, (0, N_FFT // 2 + 1 - N_BINS))  # nothing above 4 kHz
    sf.write(args.out / f"{name}.wav", torch.istft(spectrum.T, N_FFT, HOP, window=WINDOW), RATE)

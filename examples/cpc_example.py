"""VQ-CPC (van Niekerk et al. 2020): learn discrete speech units from audio alone.

Copy this file, minispeech/models/cpc.py and minispeech/features.py to one folder. SPEECH holds a folder of 16 kHz
recordings for each speaker. At the end it prints the units of the first recording, 50 a second.

    python cpc_example.py SPEECH --steps 5000
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path

import soundfile as sf
import torch
from cpc import CPCLoss, Encoder
from features import MelSettings, log_mel

MEL = MelSettings(rate=16000, n_fft=512, window=400, hop=160, n_mels=40)  # 25 ms, every 10 ms
CROP_FRAMES = 96
SPEAKERS_PER_BATCH = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("speech", type=Path)
parser.add_argument("--steps", type=int, default=5000)
parser.add_argument("--batch-size", type=int, default=8, help="crops of each speaker in a batch")
args = parser.parse_args()
torch.manual_seed(0)
random.seed(0)


def read_mel(path: Path) -> torch.Tensor:
    """A recording's log mel (mels, frames), standardised so that its level and its microphone matter little."""
    wave, rate = sf.read(path, dtype="float32", always_2d=True)
    if rate != MEL.rate:
        parser.error(f"{path}: {rate} Hz; convert it to {MEL.rate}")
    mel = log_mel(wave.mean(1), MEL)
    return ((mel - mel.mean(0)) / mel.std(0).clamp(min=0.1)).T


def crop(mel: torch.Tensor) -> torch.Tensor:
    start = random.randint(0, mel.shape[1] - CROP_FRAMES)
    return mel[:, start : start + CROP_FRAMES]


# Data: each speaker's mels, in memory.
paths = sorted(p for p in args.speech.glob("*/**/*") if p.suffix in (".wav", ".flac", ".ogg"))
mels_of = defaultdict(list)
for path in paths:
    mel = read_mel(path)
    if mel.shape[1] >= CROP_FRAMES:
        speaker = path.relative_to(args.speech).parts[0]
        mels_of[speaker].append(mel)
if not mels_of:
    parser.error(f"{args.speech}: give a folder for each speaker, with recordings of a second or more")

# Model: an encoder half as wide as the paper's, and the loss, which has weights of its own to predict each step ahead.
encoder = Encoder(MEL.n_mels, channels=256, n_codes=256, z_dim=64, c_dim=128, decay=0.99)
criterion = CPCLoss(z_dim=64, c_dim=128, n_steps=6, n_negatives=17)
optimizer = torch.optim.Adam([*encoder.parameters(), *criterion.parameters()], lr=1e-3)

for step in range(1, args.steps + 1):
    # A speaker's crops lie together, since each prediction's negatives come from them: the voice then gives no hint.
    speakers = random.choices(list(mels_of), k=SPEAKERS_PER_BATCH)
    crops = [crop(mel) for speaker in speakers for mel in random.choices(mels_of[speaker], k=args.batch_size)]
    mels = torch.stack(crops)  # (B, mels, 2T)

    # The codes z (B, T, D), and the context c (B, T, C) that must pick the coming codes out from the negatives.
    z, c, vq_loss, perplexity = encoder(mels)
    cpc_loss, accuracy = criterion(z, c, n_speakers=SPEAKERS_PER_BATCH)
    loss = cpc_loss + vq_loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # the codebook has no gradient: the forward pass moved it
    print(f"step {step}  loss {loss.item():.3f}  accuracy {accuracy.mean():.2f}  perplexity {perplexity:.0f}")

# Use: a recording as a sequence of units.
_, _, units = encoder.eval().encode(read_mel(paths[0])[None])
print(f"units of {paths[0].name}:", *units[0].tolist())

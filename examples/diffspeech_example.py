"""DiffSpeech (Liu et al. 2022): FastSpeech 2 draws a smooth mel, and shallow diffusion adds the detail.

Copy this file, minispeech/models/diffspeech.py and minispeech/features.py to one folder. CORPUS is laid out as LJSpeech
is: metadata.csv has lines of NAME|TEXT, and wavs/ has NAME.wav, at 16 kHz. At the end it speaks --text.

    python diffspeech_example.py CORPUS said.wav --steps 10000
"""

import argparse
import random
from pathlib import Path

import soundfile as sf
import torch
from diffspeech import DiffSpeech
from features import MELS, griffin_lim, log_mel, pitch
from torch.nn.utils.rnn import pad_sequence

MEL = MELS["16k"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("--text", default="the birch canoe slid on the smooth planks.")
parser.add_argument("--steps", type=int, default=10000)
parser.add_argument("--batch-size", type=int, default=8)
args = parser.parse_args()
if args.out.exists():
    parser.error(f"{args.out} exists; give another name")
torch.manual_seed(0)
random.seed(0)

# Text: a token for each character of the transcripts, counted from 1, since 0 is padding.
lines = [line.split("|") for line in (args.corpus / "metadata.csv").read_text("utf-8-sig").splitlines() if line]
texts = {name: text.lower() for name, *_, text in lines}
token_of = {character: token for token, character in enumerate(sorted(set("".join(texts.values()))), 1)}
if unknown := set(args.text.lower()) - set(token_of):
    parser.error(f"--text has {unknown}, which the transcripts lack")


def tokenize(text: str) -> torch.Tensor:
    return torch.tensor([token_of[character] for character in text])


def read(name: str) -> torch.Tensor:
    (path,) = args.corpus.glob(f"wavs/{name}.*")
    wave, rate = sf.read(path, dtype="float32", always_2d=True)
    if rate != MEL.rate:
        parser.error(f"{path}: {rate} Hz; convert it to {MEL.rate}, or choose another of MELS")
    return torch.from_numpy(wave).mean(1)


def pad(sequences: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """The sequences as one batch, and their lengths."""
    return pad_sequence(sequences, batch_first=True), torch.tensor([len(sequence) for sequence in sequences])


# Data: each sentence's tokens (N,), its log mel (T, M), and its pitch in Hz (T,). The model finds the durations.
items = []
for name, text in texts.items():
    wave = read(name)
    items.append((tokenize(text), log_mel(wave, MEL), pitch(wave, MEL)))

# Model: the paper's layers, fewer and half as wide. Its first stage standardises mels; its second scales them to ±1.
sizes = dict(width=128, hidden_width=256, encoder_layers=2, decoder_layers=2, predictor_width=64)
model = DiffSpeech(n_symbols=1 + len(token_of), denoiser_width=128, denoiser_layers=6, **sizes)
frames = torch.cat([mel for _, mel, _ in items])
model.mel_std, model.mel_mean = torch.std_mean(frames, 0)
model.mel_min, model.mel_max = frames.aminmax(dim=0)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
speakers = torch.zeros(args.batch_size, dtype=torch.long)

for step in range(1, args.steps + 1):
    sentences, mels, pitches = zip(*random.choices(items, k=args.batch_size), strict=True)
    tokens, token_lengths = pad(sentences)
    mels, mel_lengths = pad(mels)
    f0_hz, _ = pad(pitches)

    # First FastSpeech learns durations, pitch and the mel. Then it is frozen, and the denoiser learns to name the noise
    # that has been added to a real mel.
    diffusion = step > args.steps / 2
    losses, _ = model(tokens, token_lengths, mels, mel_lengths, f0_hz, speakers, diffusion=diffusion)
    loss = losses["diffusion"] if diffusion else sum(losses.values())
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    print(f"step {step}  loss {loss.item():.3f}  stage {1 + diffusion}")

# Use: the smooth mel is noised up to the shallow step, and denoised from there. Griffin-Lim stands in for a vocoder.
speech = model.eval().generate(*pad((tokenize(args.text.lower()),)), speakers[:1])
sf.write(args.out, griffin_lim(speech.mels[0], MEL), MEL.rate)

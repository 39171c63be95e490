"""Tacotron 2 (Shen et al. 2018): learn to speak in one person's voice.

Copy this file, minispeech/models/tacotron.py and minispeech/features.py to one folder. CORPUS is laid out as LJSpeech
is: metadata.csv has lines of NAME|TEXT, and wavs/ has NAME.wav, at 16 kHz. At the end it speaks --text.

    python tacotron_example.py CORPUS said.wav --steps 10000
"""

import argparse
import random
from pathlib import Path

import soundfile as sf
import torch
from features import MELS, griffin_lim, log_mel
from tacotron import Tacotron2, alignment_score, collate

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


# Data: each sentence's tokens (N,), its log mel (T, M), and its speaker, who is always number 0.
items = [(tokenize(text), log_mel(read(name), MEL), 0) for name, text in texts.items()]

# Model: the paper's layers, with location-sensitive attention, at a quarter of their width. It standardises the mels.
model = Tacotron2(
    n_symbols=1 + len(token_of),
    r=3,  # frames from each decoder step; the fewer steps a sentence takes, the sooner attention forms
    embedding_width=128,
    encoder_width=128,
    prenet_width=64,
    decoder_width=256,
    attention_width=32,
    postnet_width=128,
)
model.mel_std, model.mel_mean = torch.std_mean(torch.cat([mel for _, mel, _ in items]), 0)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for step in range(1, args.steps + 1):
    batch = collate(random.choices(items, k=args.batch_size), model.r)

    # Teacher forcing: each decoder step hears the true frame before it, and predicts the next r and whether to stop.
    losses, prediction = model(*batch)
    loss = losses["mel"] + losses["stop"] + losses["guided"]  # the last draws attention to the diagonal
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

    # The loss falls even if the text is ignored. Speech comes only when attention is sharp and diagonal.
    alignment = alignment_score(prediction.attention.detach(), batch.token_lengths, batch.mel_lengths // model.r)
    print(f"step {step}  loss {loss.item():.3f}  alignment {alignment:.2f}")

# Use: each step now hears the model's own last frame. Griffin-Lim stands in for a vocoder.
tokens = tokenize(args.text.lower())
mels, *_ = model.eval().generate(tokens[None], token_lengths=torch.tensor([len(tokens)]), speakers=torch.tensor([0]))
sf.write(args.out, griffin_lim(mels[0], MEL), MEL.rate)

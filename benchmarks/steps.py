"""A training step of each model on random input of a batch's size, and a way to time one.

A case's `scale` shortens its sequences.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import train_cpc
import train_dcnet
import train_kws
import train_tts
import train_vc
import train_vocoder
from minispeech.data import cpc as crops
from minispeech.models import cpc, dcnet, dfsmn, diffspeech, tacotron, vc, vocoder
from minispeech.optim import make_optimizer


class Case(NamedTuple):
    model: nn.Module
    loss: Callable[[], Tensor]  # on one batch
    optimizer_name: str


def cpc_case(preset: str, device: str, scale: float = 1) -> Case:
    args = train_cpc.parse(["--preset", preset])
    n_mels = crops.FEATURES[args.features].n_mels
    encoder = cpc.Encoder(n_mels, **cpc.PRESETS[preset])
    criterion = cpc.CPCLoss(
        z_dim=encoder.rnn.input_size,
        c_dim=encoder.rnn.hidden_size,
        n_steps=args.predict_steps,
        n_negatives=args.negatives,
        spare=args.spare_steps,
    )
    n_frames = max(int(scale * args.crop_frames), crops.MIN_FRAMES)
    mels = torch.randn(args.batch_speakers * args.batch_crops, n_frames, n_mels, device=device).mT

    def loss() -> Tensor:
        z, c, vq_loss, _ = encoder(mels)
        cpc_loss, _ = criterion(z, c, n_speakers=args.batch_speakers)
        return cpc_loss + vq_loss

    return Case(nn.ModuleList([encoder, criterion]).to(device), loss, args.optimizer)


def dcnet_case(preset: str, device: str, scale: float = 1) -> Case:
    args = train_dcnet.parse(["--preset", preset])
    settings = train_dcnet.SPECTRA[preset]
    widths = settings.band_widths
    model = dcnet.DCNet(len(widths), band_widths=widths, **dcnet.PRESETS[preset]).to(device)
    spectra = settings.stft(torch.randn(args.batch_size, 3, int(scale * args.seconds * settings.rate), device=device))
    features = settings.features(spectra[:, 0])
    pooled = settings.pool(spectra)
    criterion = dcnet.classic_loss if args.loss == "classic" else dcnet.kmeans_loss
    return Case(model, lambda: criterion(model(features), pooled[:, 0], pooled[:, 1:]), args.optimizer)


def speech_batch(preset: str, device: str, scale: float) -> tacotron.Batch:
    """A whole small batch; or, to save time, the paper's 32 sentences cut short. A token lasts four frames."""
    n_sentences = 32 if preset == "paper" else 7
    n_tokens = int(scale * (20 if preset == "paper" else 60))
    sentence = (torch.randint(1, 52, (n_tokens,)), torch.randn(4 * n_tokens, 80), 0)
    batch = tacotron.collate([sentence] * n_sentences)
    return tacotron.Batch._make(field.to(device) for field in batch)


def total(losses: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(losses.values())).sum()


def tacotron_case(preset: str, device: str, scale: float = 1) -> Case:
    args = train_tts.parse(["--preset", preset])
    model = tacotron.Tacotron2(**tacotron.PRESETS[preset]).to(device)
    batch = speech_batch(preset, device, scale)

    def loss() -> Tensor:
        losses, _ = model.losses(**batch._asdict())
        return total(losses)

    return Case(model, loss, args.optimizer)


def diffspeech_case(preset: str, device: str, scale: float = 1) -> Case:
    """The first stage, which takes most of a small run."""
    args = train_tts.parse(["--preset", preset, "--model", "diffspeech"])
    model = diffspeech.DiffSpeech(**diffspeech.PRESETS[preset]).to(device)
    tokens, token_lengths, mels, mel_lengths, _, speakers = speech_batch(preset, device, scale)
    f0_hz = 100 + 100 * torch.rand(mels.shape[:2], device=device)

    def loss() -> Tensor:
        losses, _ = model(tokens, token_lengths, mels, mel_lengths, f0_hz, speakers, stage="auxiliary")
        return total(losses)

    return Case(model, loss, args.optimizer)


def dfsmn_case(preset: str, device: str, scale: float = 1) -> Case:
    args = train_kws.parse(["--preset", preset, "--workers", "0"])
    model = dfsmn.DFSMN(n_features=120, n_classes=9, **dfsmn.PRESETS[preset]).to(device)
    n_rows = int(76 * scale)
    features = torch.randn(args.batch_size, n_rows, 2, 120, device=device)
    labels = torch.randint(9, (args.batch_size, n_rows), device=device)

    def loss() -> Tensor:
        logits = model(features)
        return dfsmn.frame_loss(logits, labels) + args.detection_weight * dfsmn.detection_loss(logits, labels, 4)

    return Case(model, loss, args.optimizer)


def vocoder_case(preset: str, device: str, scale: float = 1) -> Case:
    args = train_vocoder.parse(["--preset", preset])
    model = vocoder.SourceFilter(**vocoder.PRESETS[preset]).to(device)
    n_frames = max(int(scale * args.crop_frames), 8)
    mels = torch.randn(args.batch_size, n_frames, 80, device=device)
    waves = torch.randn(args.batch_size, (n_frames - 1) * model.hop, device=device)
    f0_hz = 100 + 100 * torch.rand(mels.shape[:2], device=device)
    return Case(model, lambda: total(model.losses(mels, waves, f0_hz)), args.optimizer)


def vc_case(preset: str, device: str, scale: float = 1) -> Case:
    """The decoder alone."""
    args = train_vc.parse(["--preset", preset])
    model = vc.Decoder(unit_dim=32, **vc.PRESETS[preset]).to(device)
    n_frames = int(scale * args.crop_frames)
    units = torch.randn(args.batch_size, n_frames, 32, device=device)
    positions = torch.arange(n_frames, device=device).float()
    mels = torch.randn(args.batch_size, n_frames, 80, device=device)
    f0_hz = 100 + 100 * torch.rand(mels.shape[:2], device=device)
    speakers = torch.zeros(args.batch_size, dtype=torch.long, device=device)
    return Case(model, lambda: model.loss(model(units, positions, f0_hz, speakers), mels), args.optimizer)


CASES = dict(
    cpc=cpc_case,
    dcnet=dcnet_case,
    tacotron=tacotron_case,
    diffspeech=diffspeech_case,
    dfsmn=dfsmn_case,
    vocoder=vocoder_case,
    vc=vc_case,
)


def training_step(model: nn.Module, loss: Callable[[], Tensor], optimizer_name: str) -> Callable[[], None]:
    optimizer = make_optimizer(model, optimizer_name, lr=1e-5)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds(work: Callable[[], object], device: str = "cpu", budget_s: float = 2.0) -> float:
    """The median of as many calls as fit the budget, at least two, after one that warms up."""
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < budget_s:
        started = time.perf_counter()
        work()
        if device != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - started)
    return sorted(times[1:])[(len(times) - 2) // 2]

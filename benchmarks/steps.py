"""A training step of each model on random input of a batch's size, and ways to measure one.

A case's `scale` shortens its sequences.
"""

import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import train_cpc
import train_dcnet
import train_kws
import train_tts
from minispeech.data import crops
from minispeech.models import cpc, dcnet, dfsmn, diffspeech, tacotron
from minispeech.optim import make_optimizer

KERNELS = dict(
    products=r"aten::(add|b|baddb)?mm_?$|aten::_scaled_dot_product",
    convolutions="aten::convolution",
    recurrent="aten::mkldnn_rnn_layer",
    optimiser="Optimizer.step",
)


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
    model, shape = dfsmn.DFSMN(120, 9, **dfsmn.PRESETS[preset]).to(device), (args.batch_size, int(76 * scale))
    features, labels = torch.randn(*shape, 2, 120, device=device), torch.randint(9, shape, device=device)

    def loss() -> Tensor:
        logits = model(features)
        return dfsmn.frame_loss(logits, labels) + args.detection_weight * dfsmn.detection_loss(logits, labels, 4)

    return Case(model, loss, args.optimizer)


CASES = dict(cpc=cpc_case, dcnet=dcnet_case, tacotron=tacotron_case, diffspeech=diffspeech_case, dfsmn=dfsmn_case)


def training_step(model: nn.Module, loss: Callable[[], Tensor], optimizer_name: str) -> Callable[[], None]:
    optimizer = make_optimizer(model, optimizer_name, lr=1e-5)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def profile(step: Callable[[], None], count: int) -> dict[str, float]:
    """Percent of `count` steps' time on the CPU in each kind of work. The rest is element-wise work and calls."""
    with torch.profiler.profile() as recorded:
        started = time.perf_counter()
        for _ in range(count):
            step()
        whole_us = 1e6 * (time.perf_counter() - started)
    percent = dict.fromkeys(KERNELS, 0.0)

    def tally(event: Any) -> None:
        kind = next((kind for kind, pattern in KERNELS.items() if re.match(pattern, event.name)), None)
        if kind:
            percent[kind] += 100 * event.cpu_time_total / whole_us
        for child in () if kind else event.cpu_children:
            tally(child)

    for event in recorded.events() or ():
        if event.cpu_parent is None:
            tally(event)
    return percent | dict(rest=100 - sum(percent.values()))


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

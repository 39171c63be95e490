"""What the models of 0.1.0 computed, in a few numbers a tensor: first weights, outputs, losses and gradients.

checkpoints/pins.json was written by running this file with 0.1.0's package on the path. It must not be remade with
later code. Only public calls are used, so a model may be rewritten freely underneath them.
"""

import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from minispeech.models import cpc, dcnet, dfsmn, diffspeech, tacotron

FOLDER = Path(__file__).parent / "checkpoints"
RECORD = FOLDER / "pins.json"


def noise(*shape, seed=0):
    """Normal noise from numpy's frozen generator, which is the same on every machine and leaves torch's alone."""
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


def summary(tensor):
    """The shape, the norm, and two random projections, which move by about the norm of any change."""
    values = torch.as_tensor(tensor).detach().double()
    projections = noise(2, values.numel()).double() @ values.flatten()
    return [list(values.shape), *(float(f"{number:.6g}") for number in [values.norm(), *projections])]


def draws():
    """Tells whether this build of torch turns a seed into the same dropout masks and noise as the recording's did."""
    torch.manual_seed(0)
    return summary(torch.cat([F.dropout(torch.ones(64)), torch.rand(64), torch.randn(64), torch.randint(9, (64,))]))


def cpc_model(config):
    return nn.ModuleDict(dict(encoder=cpc.Encoder(**config["model"]), criterion=cpc.CPCLoss(**config["loss"])))


def cpc_outputs(model):
    mels = noise(4, 40, 33)
    z, c, units = model.encoder.encode(mels)
    return dict(z=z, c=c, units=units, unquantized=model.encoder.unquantized(mels))


def cpc_losses(model):
    z, c, vq_loss, perplexity = model.encoder(noise(4, 40, 48))
    cpc_loss, _ = model.criterion(z, c, 2)  # not the accuracy: in 0.1.0, rounding errors settled its ties
    return dict(cpc=cpc_loss, vq=vq_loss, perplexity=perplexity.detach())


def sources(model):
    shape = 2, 2, 7, len(model.mean)
    return torch.complex(noise(*shape), noise(*shape, seed=1)) * noise(*shape, seed=2).square()


def dcnet_outputs(model):
    features = sources(model).sum(1).abs().log()
    embeddings = model(features)
    masks = dcnet.cluster(embeddings[0], features[0].exp().flatten(), n_speakers=2)
    short = model(features, torch.tensor([7, 4]))[1, : 4 * features.shape[2]]
    return dict(embeddings=embeddings, short=short, masks=masks.amax(0))  # the speakers come in any order


def dcnet_losses(model):
    spectra = sources(model)
    mixture, loudest = spectra.sum(1), spectra.abs().argmax(1)
    embeddings = model(mixture.abs().log())
    return dict(
        affinity=dcnet.affinity_loss(embeddings, loudest, (mixture.abs() > 0.3).float()) / loudest[0].numel(),
        whitened=dcnet.whitened_loss(embeddings, loudest, mixture.abs()),
        kmeans=dcnet.kmeans_loss(embeddings, mixture, spectra),
    )


def dfsmn_outputs(model):
    features = noise(2, 30, 2, 120)
    logits = model(features)
    scores, starts = dfsmn.keyword_scores(logits.log_softmax(2), n_states=4)
    streamed, _ = model.stream(features[0], torch.ones(30), model.empty_cache(2))
    return dict(logits=logits, scores=scores, starts=starts[:, 3:], streamed=streamed[model.delay :])


def dfsmn_losses(model):
    logits = model(noise(2, 30, 2, 120))
    labels = torch.tensor([[0] * 10 + [1, 1, 2, 2, 3, 3, 4, 4] + [-100] * 2 + [0] * 10, [0] * 30])
    return dict(frame=dfsmn.frame_loss(logits, labels), detection=dfsmn.detection_loss(logits, labels, 4))


def sentences():
    items = [([1, 4, 5, 3, 5, 4, 2], noise(25, 80) - 3, 1), ([1, 5, 4, 2], noise(14, 80, seed=1) - 3, 0)]
    return tacotron.collate(items, 2)


def tacotron_outputs(model):
    tokens, token_lengths, _, _, _, speakers = sentences()
    mels, lengths, attention, stopped = model.generate(tokens, token_lengths, speakers, seed=3)
    return dict(mels=mels, lengths=lengths, attention=attention, stopped=stopped)


def tacotron_losses(model):
    tokens, token_lengths, mels, mel_lengths, stops, speakers = sentences()
    losses, attention = model.losses(tokens, token_lengths, mels, mel_lengths, stops, speakers)
    with torch.no_grad():
        before, after, stop_logits, _ = model(tokens, token_lengths, mels, speakers, mel_lengths)
    return losses | dict(attention=attention.detach(), before=before, after=after, stop_logits=stop_logits)


def diffspeech_outputs(model):
    tokens, token_lengths, _, _, _, speakers = sentences()
    outputs = {}
    for steps in (None, 0, 2):
        mels, lengths, alignment = model.generate(tokens, token_lengths, speakers, 3, 1.2, 2.0, sampling_steps=steps)
        outputs[f"mels in {steps} steps"] = torch.cat([mel[:n] for mel, n in zip(mels, lengths, strict=True)])
    return outputs | dict(lengths=lengths, alignment=alignment)


def diffspeech_losses(model):
    tokens, token_lengths, mels, mel_lengths, _, speakers = sentences()
    f0_hz = (150 + 40 * noise(2, 24)) * (noise(2, 24, seed=1) > -0.5)
    results = {}
    for stage in ("auxiliary", "diffusion", "both"):
        losses, alignment = model.losses(tokens, token_lengths, mels, mel_lengths, f0_hz, speakers, stage)
        results |= {f"{name} in {stage}": loss for name, loss in losses.items()}
    return results | dict(alignment=alignment)


# For each fixture: its model from a config, its outputs in evaluation, its losses in training, and the changes to its
# config that give the paper's variant.
MODELS = dict(
    cpc=(
        cpc_model,
        cpc_outputs,
        cpc_losses,
        dict(model=dict(spherical=False, warp=0.0, gain=0.0, revive=False), loss=dict(n_negatives=5, spare=0)),
    ),
    dcnet=(
        lambda config: dcnet.DCNet(**config["model"]),
        dcnet_outputs,
        dcnet_losses,
        dict(model=dict(n_bins=9, layers=2, dropout=0.2, activation="tanh", residual=False, pitches=0)),
    ),
    kws=(
        lambda config: dfsmn.DFSMN(**config["model"]),
        dfsmn_outputs,
        dfsmn_losses,
        dict(model=dict(select_after=1, residual=False)),
    ),
    tacotron=(
        lambda config: tacotron.Tacotron2(**config["model"]),
        tacotron_outputs,
        tacotron_losses,
        dict(model=dict(attention="location", location_filters=3, location_kernel=5, zoneout=0.1)),
    ),
    diffspeech=(
        lambda config: diffspeech.DiffSpeech(**config["model"]),
        diffspeech_outputs,
        diffspeech_losses,
        dict(model=dict(mixer="attention", width=8, residual_std=0.0, symbol_dropout=0.0, temperature=1.0)),
    ),
)
CASES = [f"{name} {variant}" for name in MODELS for variant in ("fixture", "paper")]


def measure(case):
    """Summaries by group and name, in order. The groups "first weights" and "training" depend on torch's draws."""
    name, variant = case.split()
    build, outputs, losses, paper = MODELS[name]
    saved = torch.load(FOLDER / f"format-1/{name}.pt", weights_only=True)
    config = saved["config"]
    if variant == "paper":
        config = {part: config[part] | changes for part, changes in paper.items()}

    torch.manual_seed(0)
    model = build(config)
    first = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    groups = {"first weights": dict(all=first)}
    if variant == "fixture":
        model.load_state_dict(saved["model"])
    else:  # no weight is left at zero, so every path counts
        state = {key: 0.3 * noise(*p.shape, seed=seed) for seed, (key, p) in enumerate(model.named_parameters())}
        state |= {"encoder.quantizer.embedding": 0.3 * noise(8, 4), "denoiser_trained": torch.tensor(1)}
        model.load_state_dict(state, strict=False)
    with torch.no_grad():
        groups["evaluation"] = outputs(model.eval())

    torch.manual_seed(1)
    results = losses(model.train())
    sum(value for value in results.values() if value.requires_grad).backward()
    gradients = {f"gradient of {key}": parameter.grad for key, parameter in model.named_parameters()}
    buffers = {key: value for key, value in model.state_dict().items() if "running" in key or "quantizer" in key}
    groups["training"] = results | gradients | buffers

    summaries = {group: {key: summary(value) for key, value in found.items()} for group, found in groups.items()}
    order = dict(parameters=" ".join(dict(model.named_parameters())), state=" ".join(model.state_dict()))
    return summaries | dict(order=order)


if __name__ == "__main__":
    with RECORD.open("x") as file:
        json.dump({case: measure(case) for case in CASES} | dict(draws=draws()), file)
        file.write("\n")

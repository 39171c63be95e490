"""Train deep-clustering speaker separation, from single speakers or from ready mixtures."""

import argparse
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor

from minispeech import audio, flags
from minispeech.data import mixtures
from minispeech.data.clips import Clips, hold_out, voice
from minispeech.data.mixtures import Mixtures, Spectra, bin_weights, loudest
from minispeech.errors import InputError, clean_exit
from minispeech.metrics import si_sdr_improvement
from minispeech.models.dcnet import PRESETS, DCNet, affinity_loss, kmeans_loss
from minispeech.script import Run
from minispeech.separate import apply_masks, draw, masks_of
from minispeech.trainer import Trainer

RECIPES = {
    "small": dict(
        steps=6000,
        loss="kmeans",
        batch_size=6,
        seconds=2.31,
        optimizer="soap",
        beta2=0.98,
        lr=5e-3,
        weight_decay=0.05,
        validate_every=1000,
    ),
    "paper": dict(
        steps=500_000,
        loss="classic",
        batch_size=1,
        seconds=6.0,
        speed_range=0.0,
        optimizer="rmsprop",
        lr=1e-5,
        decay="constant",
        warmup_steps=0,
        clip_norm=200.0,
        validate_every=20_000,
    ),
}
SPECTRA = {"small": Spectra(n_fft=384, hop=192, normalise=True), "paper": Spectra()}


def criterion(name: str, embeddings: Tensor, spectra: Tensor) -> Tensor:
    mixture, sources = spectra[:, 0], spectra[:, 1:]
    if name == "classic":
        return affinity_loss(embeddings, loudest(sources), bin_weights(mixture, name), sources.shape[1])
    return kmeans_loss(embeddings, mixture, sources)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="si_sdri")
    add = parser.add_argument_group("separation").add_argument
    add("--speakers", type=flags.number(int, 2, 4), help="in a mixture (default: 2, or as many as ready mixtures have)")
    add("--loss", choices=("kmeans", "classic"), help="the error of the masks from k-means, or the l2 affinity loss")
    add("--batch-size", type=flags.COUNT, help="mixtures in a batch")
    add("--seconds", type=flags.number(float, 0.1, 600), help="the longest training mixture")
    add("--speed-range", type=flags.number(float, 0, 0.5), default=0.2, help="the natural log of the largest change")
    return flags.parse(parser, argv, "dcnet", RECIPES)


def split(clips: Clips, n_speakers: int) -> tuple[Clips, Clips]:
    voices = clips.groups(voice).values()
    if clips.utterances[0].sources:
        return hold_out(clips, 0.05, at_most=500)
    if len(voices) < n_speakers:
        folder = clips.utterances[0].path.parent
        raise InputError(f"{folder}: {len(voices)} speakers cannot be mixed; give {n_speakers} or more, a folder each")
    if len(voices) >= 40 or any(u.split for u in clips.utterances) or sum(len(v) > 1 for v in voices) < n_speakers:
        return hold_out(clips, 0.05, voice, at_least=n_speakers)
    held = {index for indices in voices for index in indices[1::25]}  # few voices are all needed for training
    return clips.select(sorted(set(range(len(clips))) - held)), clips.select(sorted(held))


def prepare(args: argparse.Namespace, run: Run, spectra: Spectra) -> tuple[Mixtures, Mixtures]:
    clips = mixtures.load(run.corpus(), spectra.rate, args.cache)
    n_speakers = args.speakers or len(clips.utterances[0].sources) or 2
    valid_corpus = run.valid_corpus()
    if valid_corpus:
        train, valid = clips.trainable(), mixtures.load(valid_corpus, spectra.rate, args.cache)
    else:
        train, valid = split(clips, n_speakers)
    shape = n_speakers, args.batch_size, args.seconds
    train_set = Mixtures(train, spectra, *shape, args.speed_range, device=run.data_device)
    return train_set, Mixtures(valid, spectra, n_speakers, 8, 4.0, n_batches=None if valid.utterances[0].sources else 8)


class WithWaves:
    """Validation batches also carry their waves, for scoring."""

    def __init__(self, source: Mixtures) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> tuple[Any, ...]:
        waves = self.source.waves(index, rng)
        return *self.source.analyse(waves), waves


def validate(trainer: Trainer, model: DCNet, valid_set: Mixtures, loss_name: str) -> dict[str, Any]:
    rows, settings = [], valid_set.spectra
    for spectra, lengths, waves in trainer.held_out(WithWaves(valid_set)):
        embeddings = model(settings.features(spectra[:, 0], lengths), lengths)
        loss = criterion(loss_name, embeddings, spectra)
        for embedding, spectrum, wave in zip(embeddings, spectra[:, 0], waves, strict=True):
            spectrum = spectrum[: wave.shape[1] // settings.hop + 1]
            masks = masks_of(embedding[: spectrum.numel()], spectrum, loss_name, valid_set.n_speakers)
            estimates, (mixture, *sources) = apply_masks(masks, wave[0], settings), wave.cpu().numpy()
            rows.append((1, dict(loss=loss, si_sdri=si_sdr_improvement(estimates, np.stack(sources), mixture))))
            if len(rows) == 1 and trainer.is_writer:
                with trainer.samples() as folder:
                    draw(folder / "masks.png", spectrum, embedding[: spectrum.numel()], masks)
                    for k, sound in enumerate([mixture, *estimates]):
                        audio.write(folder / (f"mixture_s{k}.wav" if k else "mixture.wav"), sound, settings.rate)
    return trainer.mean(rows)


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args)
    settings = Spectra(**run.inherit("features", asdict(SPECTRA[args.preset or "small"])))
    train_set, valid_set = prepare(args, run, settings)
    fixed = dict(n_bins=settings.n_fft // 2 + 1, rate=settings.rate)
    sizes = run.sizes(DCNet, PRESETS, **fixed)
    config = dict(model=sizes, features=asdict(settings), n_speakers=train_set.n_speakers, loss=args.loss)
    config["data"] = dict(train=train_set.clips.fingerprint(), valid=valid_set.clips.fingerprint())
    model = DCNet(**sizes)
    model.mean[:], model.std[:] = train_set.statistics()
    run.compile([model])

    trainer = run.trainer(model, run.optimizer(model), run.schedule(), config=config)
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, model, valid_set, args.loss))
    for _epoch in trainer.epochs():
        for spectra, lengths in trainer.batches(train_set):
            features = settings.features(spectra[:, 0], lengths)
            with trainer.autocast():
                embeddings = model(features, lengths)
            loss = criterion(args.loss, embeddings, spectra)
            trainer.backward(loss)
            trainer.step()
            trainer.log(loss=loss)
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, model, valid_set, args.loss))
    trainer.say(run.how_to_use("separate", args.out / "samples" / "mixture.wav", "--out", "separated"))


if __name__ == "__main__":
    main()

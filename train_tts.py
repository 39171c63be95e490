"""Train multi-speaker text to speech, Tacotron 2 or DiffSpeech, on audio with transcripts."""

import argparse
from dataclasses import asdict
from typing import Any

import torch

from minispeech import audio, flags, text
from minispeech.data import sentences
from minispeech.data.clips import Clips, hold_out
from minispeech.data.corpus import Corpus
from minispeech.data.sentences import SentenceBatches
from minispeech.errors import InputError, clean_exit
from minispeech.features import MELS, MelSettings, griffin_lim
from minispeech.models import diffspeech, tacotron
from minispeech.pictures import save_picture
from minispeech.script import Run
from minispeech.synthesize import MODELS
from minispeech.trainer import Trainer

SMALL = dict(
    features="16k",
    steps=6000,
    batch_frames=1800,
    optimizer="soap",
    beta2=0.98,
    lr=3e-3,
    weight_decay=0.1,
    validate_every=500,
)
PAPER = dict(lr=5e-4, decay="step", validate_every=2000)
RECIPES = {
    "tacotron small": SMALL,
    "diffspeech small": SMALL,
    "tacotron paper": PAPER | dict(features="ttslearn", steps=100_000, batch_frames=16_000, eps=1e-6, warmup_steps=0),
    "diffspeech paper": PAPER
    | dict(
        features="natspeech",
        steps=260_000,
        batch_frames=40_000,
        optimizer="adamw",
        beta2=0.98,
        warmup_steps=4000,
        decay_every=150_000,
        diffusion_share=0.6,
    ),
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="mel_error")
    add = parser.add_argument_group("text to speech").add_argument
    add("--model", choices=MODELS, default="tacotron", help="the architecture")
    add("--features", choices=MELS, help="mel settings; hifigan suits the public 22.05 kHz vocoder")
    add("--phonemes", action="store_true", help="transcripts are space-separated phonemes (default: characters)")
    add("--batch-frames", type=flags.COUNT, help="mel frames in a batch, padding included")
    add("--diffusion-share", type=flags.number(float, 0, 0.99), default=0.2, help="of the budget, for DiffNet's stage")
    return flags.parse(parser, argv, "tts", RECIPES)


def split(
    args: argparse.Namespace, run: Run, corpus: Corpus, settings: MelSettings, phonemes: bool
) -> tuple[Clips, Clips]:
    clips = sentences.load(corpus, settings, phonemes, args.cache)
    valid_corpus = run.valid_corpus()
    if valid_corpus:
        train, valid = clips.trainable(), sentences.load(valid_corpus, settings, phonemes, args.cache)
    elif len(clips.groups(lambda u: u.text)) > 20:  # by sentence, so that no voice has trained on a validation text
        train, valid = hold_out(clips, 0.02, lambda u: u.text, at_least=5, at_most=200)
    else:
        train, valid = hold_out(clips, 0.02, at_most=200)
    speakers = train.groups(lambda u: u.speaker)
    if not (valid := valid.where(lambda u: u.speaker in speakers)):
        raise InputError(
            f"{(valid_corpus or corpus).root}: no validation speaker is in training: {list(speakers)[:10]}"
        )
    return train, valid


def prepare(args: argparse.Namespace, run: Run) -> tuple[Clips, Clips, dict[str, Any]]:
    """The training and validation clips, and everything that a checkpoint must know about them."""
    corpus = run.corpus()
    inherited = run.inherited
    dumped = "Tacotron dump" in corpus.layouts
    if dumped and args.model == "diffspeech":
        raise InputError(f"{corpus.root}: a dump of mels has no pitch; give DiffSpeech the audio")
    if inherited.get("architecture", args.model) != args.model:
        source = (args.resume or args.out) if run.resuming else args.init
        raise InputError(f"{source}: a {inherited['architecture']} model; add --model {inherited['architecture']}")
    wanted = MELS["ttslearn" if dumped else args.features]
    settings = MelSettings(**run.inherit("features", asdict(wanted), flag="--features"))
    phonemes = args.phonemes or dumped or inherited.get("phonemes", False)
    train, valid = split(args, run, corpus, settings, phonemes)
    speakers = sorted(train.groups(lambda u: u.speaker))
    symbols = text.symbol_table((u.text for u in (train + valid).utterances), phonemes, inherited.get("symbols", ()))
    presets = tacotron.PRESETS if args.model == "tacotron" else diffspeech.PRESETS
    fixed = dict(n_symbols=len(symbols), n_speakers=len(speakers), n_mels=settings.n_mels)
    config = dict(
        architecture=args.model,
        model=run.sizes(MODELS[args.model], presets, **fixed),
        features=asdict(settings),
        phonemes=phonemes,
        symbols=symbols,
        speakers=speakers,
        longest_text=max(20, *(len(text.split_symbols(u.text, phonemes)) for u in train.utterances)),
        data=dict(train=train.fingerprint(), valid=valid.fingerprint()),
    )
    return train, valid, config


def validate(trainer: Trainer, model: Any, valid_set: SentenceBatches, settings: MelSettings) -> dict[str, Any]:
    rows = []
    for batch in trainer.held_out(valid_set):
        tokens, token_lengths, mels, mel_lengths, _, speakers = batch
        losses, attention = model.losses(*batch)
        scores = dict(loss=sum(losses.values()), mel_error=losses["mel"] + losses.get("diffusion", 0), **losses)
        scores["alignment"] = tacotron.alignment_score(attention, token_lengths, mel_lengths // valid_set.r)
        rows.append((mel_lengths.sum(), scores))
        if len(rows) == 1 and trainer.is_writer:  # one sentence, spoken with no teacher
            spoken, _, free_attention, *_ = model.generate(tokens[-1:], token_lengths[-1:], speakers[-1:])
            with trainer.samples() as folder:
                stem = folder / f"{trainer.steps_done:08d}"
                wave = griffin_lim(spoken[0], settings).nan_to_num(0, 0, 0)  # a wild sample must not end the run
                audio.write(stem.with_suffix(".wav"), wave.numpy(), settings.rate)
                save_picture(stem.with_suffix(".png"), mels[-1], attention[-1], spoken[0], free_attention[0])
    scores = trainer.mean(rows)
    if trainer.progress > 0.25 and scores["alignment"] < 0.4:
        trainer.say("warning: attention is not forming; check that the transcripts match the audio")
    return scores


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args)
    train, valid, config = prepare(args, run)
    settings, two_stages = MelSettings(**config["features"]), args.model == "diffspeech"
    model = MODELS[args.model](**config["model"])
    model.load_state_dict(sentences.statistics(train), strict=False)
    layers = tacotron.ConvLayer, diffspeech.Block, diffspeech.GatedLayer
    run.compile(module for module in model.modules() if isinstance(module, layers))
    tables, r = (config["symbols"], config["speakers"], config["phonemes"]), config["model"].get("r", 1)
    train_set, valid_set = (SentenceBatches(part, *tables, args.batch_frames, r, two_stages) for part in (train, valid))

    decay = run.schedule()
    boundary = 1 - args.diffusion_share if two_stages else 1.0

    def schedule(step: int, spent: float) -> float:  # each stage has a decay of its own
        return decay(step, spent / boundary if spent < boundary else (spent - boundary) / (1 - boundary))

    named = {"symbols": config["symbols"], "aligner.table": config["symbols"], "speakers": config["speakers"]}
    rows = {f"{'auxiliary.' * two_stages}{table}.weight": names for table, names in named.items()}
    trainer = run.trainer(model, run.optimizer(model), schedule, config=config, rows=rows)
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, model, valid_set, settings))
    for _epoch in trainer.epochs():
        for batch in trainer.batches(train_set):
            stage = "diffusion" if boundary < 1 and trainer.progress >= boundary else "auxiliary"
            with trainer.autocast():
                losses, _ = model.losses(*batch, stage) if two_stages else model.losses(*batch)
            loss = torch.stack(list(losses.values())).sum()
            trainer.backward(loss)
            trainer.step()
            trainer.log(loss=loss, **losses)
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, model, valid_set, settings))
    speaker = ["--speaker", config["speakers"][0]] if len(config["speakers"]) > 1 else []
    trainer.say(run.how_to_use("synthesize", "--text", valid.utterances[0].text, *speaker, "--out", "speech"))


if __name__ == "__main__":
    main()

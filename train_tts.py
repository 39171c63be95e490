"""Train multi-speaker text to speech, Tacotron 2 or DiffSpeech, on audio with transcripts."""

import argparse
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minispeech import audio, flags
from minispeech.data import tts as sentences
from minispeech.data.clips import Clips
from minispeech.data.kept import show_trimming
from minispeech.data.tts import SentenceBatch, SentenceBatches
from minispeech.errors import InputError, clean_exit
from minispeech.features import MELS, MelSettings
from minispeech.models import diffspeech, tacotron
from minispeech.models.diffspeech import DiffSpeech
from minispeech.models.tacotron import Tacotron2
from minispeech.pictures import save_picture
from minispeech.script import Run
from minispeech.text import Tokenizer
from minispeech.trainer import Trainer
from minispeech.vocode import choose_vocoder

Model = Tacotron2 | DiffSpeech
MODELS = {"tacotron": (Tacotron2, tacotron.PRESETS), "diffspeech": (DiffSpeech, diffspeech.PRESETS)}

# Each preset's defaults for the flags. Its model's sizes are in the model's own file.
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
RECIPES = {
    "tacotron small": SMALL,
    "diffspeech small": dict(SMALL, diffusion_share=0.0),  # through the vocoder, diffusion does not pay in minutes
    "tacotron paper": dict(
        features="ttslearn",
        steps=100_000,
        batch_frames=16_000,
        lr=5e-4,
        eps=1e-6,
        warmup_steps=0,
        decay="step",
        validate_every=2000,
    ),
    "diffspeech paper": dict(
        features="natspeech",
        steps=260_000,
        batch_frames=40_000,
        optimizer="adamw",
        beta2=0.98,
        lr=5e-4,
        warmup_steps=4000,
        decay="step",
        decay_every=150_000,  # beyond the first stage's end, so that its rate is constant
        diffusion_share=0.6,
        diffusion_lr=1e-3,
        diffusion_decay_every=50_000,
        validate_every=2000,
    ),
}
MIN_LONGEST_TEXT = 20  # symbols: a corpus of single words must not make synthesis cut its text inside words
UNALIGNED_SCORE = 0.4  # an alignment score under this, after a quarter of the budget, earns a warning


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="mel_error")
    add = parser.add_argument_group("text to speech").add_argument
    add("--model", choices=MODELS, default="tacotron", help="the architecture")
    add("--features", choices=MELS, help="mel settings; hifigan suits the public 22.05 kHz vocoder")
    add("--phonemes", action="store_true", help="transcripts are space-separated phonemes (default: characters)")
    add("--language", metavar="CODE", help="such as en-us: learn from espeak-ng's phonemes (default: characters)")
    add("--lexicon", type=Path, metavar="FILE", help="lines of a word and how to say it (default: none)")
    add("--batch-frames", type=flags.number(int, 1, 1_000_000), help="mel frames in a batch, padding included")

    add = parser.add_argument_group("DiffSpeech's second stage, which trains DiffNet alone").add_argument
    add("--diffusion-share", type=flags.number(float, 0, 0.99), default=0.2, help="of the budget")
    add("--diffusion-lr", type=flags.POSITIVE, help="its peak rate (default: --lr, or 0.001 for paper)")
    add(
        "--diffusion-decay-every",
        type=flags.COUNT,
        metavar="STEPS",
        help="its own updates between drops of --decay step (default: --decay-every, or 50000 for paper)",
    )
    return flags.parse(parser, argv, "tts", RECIPES)


def prepare(args: argparse.Namespace, run: Run) -> tuple[Clips, Clips, MelSettings, Tokenizer]:
    """The training and validation clips, and how their audio and text are read. Inherited weights keep their ways."""
    corpus = run.corpus()
    dumped = "Tacotron dump" in corpus.layouts  # ttslearn's mels and phonemes, with no audio
    if dumped and args.model == "diffspeech":
        raise InputError(f"{corpus.root}: a dump of mels has no pitch; give DiffSpeech the audio")
    wanted = MELS["ttslearn" if dumped else args.features]
    settings = MelSettings(**run.inherit("features", asdict(wanted), flag="--features"))
    tokenizer = Tokenizer.from_config(
        run.inherited,
        phonemes=args.phonemes or dumped,
        language=args.language,
        lexicon=sentences.read_lexicon(args.lexicon) if args.lexicon else None,
    )

    clips = sentences.load(corpus, settings, tokenizer, args.cache)
    valid_corpus = run.valid_corpus()
    valid = sentences.load(valid_corpus, settings, tokenizer, args.cache) if valid_corpus else None
    train, valid = sentences.split(clips, valid)

    if run.resuming:
        tokenizer.restore(run.inherited)
    else:
        for warning in tokenizer.learn((u.text for u in (train + valid).utterances), inherited=run.inherited):
            run.warn(warning)
    return train, valid, settings, tokenizer


def two_stage_schedule(
    args: argparse.Namespace, run: Run, first_stage_steps: Callable[[], int]
) -> Callable[[int, float], float]:
    """Each of DiffSpeech's stages has a decay of its own. `first_stage_steps()` counts those taken so far."""
    boundary = 1 - args.diffusion_share
    first = run.schedule()
    second = run.schedule(warmup_steps=0, every_steps=args.diffusion_decay_every or args.decay_every)
    second_peak = (args.diffusion_lr or args.lr) / args.lr

    def multiplier(step: int, spent: float) -> float:
        if spent < boundary and step <= first_stage_steps():
            return first(step, spent / boundary)
        # A run that is given a larger budget stays in the second stage, though it is back before the boundary.
        spent_of_stage = spent / boundary if spent < boundary else (spent - boundary) / (1 - boundary)
        return second_peak * second(step - first_stage_steps(), spent_of_stage)

    return multiplier


def compute_losses(model: Model, batch: SentenceBatch, stage: str) -> tuple[dict[str, Tensor], Tensor]:
    """The terms of the loss, and the alignment (B, decoder steps, N). `stage` is for DiffSpeech."""
    inputs = dict(
        tokens=batch.tokens,  # (B, N)
        token_lengths=batch.token_lengths,
        mels=batch.mels,  # (B, T, mels)
        mel_lengths=batch.mel_lengths,
        speakers=batch.speakers,
    )
    if isinstance(model, DiffSpeech):
        return model.losses(**inputs, f0_hz=batch.f0_hz, stage=stage)
    return model.losses(**inputs, stops=batch.stops)


def save_sample(trainer: Trainer, model: Model, batch: SentenceBatch, alignment: Tensor, settings: MelSettings) -> None:
    """Speak the batch's last sentence with no teacher, and draw it under the recording."""
    mels, _, own_alignment, *_ = model.generate(batch.tokens[-1:], batch.token_lengths[-1:], batch.speakers[-1:])
    to_wave = choose_vocoder(None, settings)
    mel = mels[0].float().cpu().nan_to_num()  # a wild sample must not end the run
    wave = np.nan_to_num(to_wave(mel)).clip(-1, 1)
    with trainer.samples() as folder:
        stem = folder / f"{trainer.steps_done:08d}"
        audio.write(stem.with_suffix(".wav"), wave, settings.rate)
        save_picture(stem.with_suffix(".png"), batch.mels[-1], alignment[-1], mels[0], own_alignment[0])


def validate(trainer: Trainer, model: Model, valid_set: SentenceBatches, settings: MelSettings) -> dict[str, Any]:
    """The losses on the held-out sentences, and how well text and audio align."""
    rows = []
    for index, batch in enumerate(trainer.held_out(valid_set)):
        losses, alignment = compute_losses(model, batch, stage="both")
        # mel_error picks best.pt. The second stage leaves the smooth mel as it is, so DiffNet's error counts too.
        scores = dict(loss=sum(losses.values()), mel_error=losses["mel"] + losses.get("diffusion", 0), **losses)
        scores["alignment"] = tacotron.alignment_score(alignment, batch.token_lengths, batch.mel_lengths // valid_set.r)
        rows.append((batch.mel_lengths.sum(), scores))
        if index == 0 and trainer.is_writer:
            save_sample(trainer, model, batch, alignment, settings)
    means = trainer.mean(rows)
    if trainer.progress > 0.25 and means["alignment"] < UNALIGNED_SCORE:
        trainer.say("warning: attention is not forming; check that the transcripts match the audio")
    return means


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args)
    architecture = run.inherited.get("architecture", args.model)
    if architecture != args.model:
        source = (args.resume or args.out) if run.resuming else args.init
        raise InputError(f"{source}: a {architecture} model; add --model {architecture}")

    # Data: the log mel and pitch of each sentence, and tables of the symbols and the speakers.
    train, valid, settings, tokenizer = prepare(args, run)
    speakers = sorted(train.groups(lambda u: u.speaker))

    # Model: it standardises mels itself, by the corpus's statistics in its mel_* buffers.
    model_class, presets = MODELS[args.model]
    n_symbols = len(tokenizer.symbols)
    sizes = run.sizes(model_class, presets, n_symbols=n_symbols, n_speakers=len(speakers), n_mels=settings.n_mels)
    model = model_class(**sizes)
    model.load_state_dict(sentences.statistics(train), strict=False)
    layers = tacotron.BLOCKS + diffspeech.BLOCKS
    run.compile(module for module in model.modules() if isinstance(module, layers))

    # Batches: sentences of like length. Tacotron makes r frames a step.
    r = sizes.get("r", 1)
    train_set = SentenceBatches(train, tokenizer, speakers, max_frames=args.batch_frames, r=r)
    valid_set = SentenceBatches(valid, tokenizer, speakers, max_frames=args.batch_frames, r=r)

    # Trainer: it resumes or loads --init here, which matches the rows of these tables by name.
    prefix = "auxiliary." if args.model == "diffspeech" else ""
    tables = {"symbols": tokenizer.symbols, "aligner.table": tokenizer.symbols, "speakers": speakers}
    rows = {f"{prefix}{table}.weight": names for table, names in tables.items()}
    longest_text = max(MIN_LONGEST_TEXT, train_set.longest_text)
    config = dict(
        tokenizer.config(),
        architecture=args.model,
        model=sizes,
        features=asdict(settings),
        speakers=speakers,
        longest_text=run.inherited["longest_text"] if run.resuming else longest_text,
        data=dict(train=train.fingerprint(), valid=valid.fingerprint()),
    )
    has_second_stage = args.model == "diffspeech" and args.diffusion_share > 0
    schedule = run.schedule()
    if has_second_stage:
        schedule = two_stage_schedule(args, run, first_stage_steps=lambda: trainer.extra.get("first_stage_steps", 0))
    trainer = run.trainer(model, run.optimizer(model), schedule, config=config, rows=rows)
    if trainer.is_writer and not run.resuming:
        with trainer.samples() as folder:
            show_trimming(folder, train)

    # A short validation comes first, so that a mistake in it shows at once.
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, model, valid_set, settings))

    for _epoch in trainer.epochs():
        for batch in trainer.batches(train_set):
            # DiffSpeech trains its auxiliary model first, and then DiffNet with that frozen.
            in_second_stage = has_second_stage and trainer.progress >= 1 - args.diffusion_share
            stage = "diffusion" if in_second_stage else "auxiliary"

            # Forward, with the recording as the teacher.
            with trainer.autocast():
                losses, _ = compute_losses(model, batch, stage)
            loss = torch.stack(list(losses.values())).sum()

            # Backward, and the update.
            trainer.backward(loss)
            trainer.step()
            if not in_second_stage:
                trainer.extra["first_stage_steps"] = trainer.steps_done

            # Log; now and then, validate and save.
            trainer.log(loss=loss, **losses)
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, model, valid_set, settings))

    voice = ["--speaker", speakers[0]] if len(speakers) > 1 else []
    trainer.say(run.how_to_use("synthesize", "--text", valid.utterances[0].text, *voice, "--out", "speech"))


if __name__ == "__main__":
    main()

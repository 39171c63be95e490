import io
import json
import random
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import soundfile as sf
import torch
from conftest import train, weights

from minispeech import checkpoint, text
from minispeech.__main__ import main
from minispeech.data import tts as sentences
from minispeech.data.corpus import read_corpus
from minispeech.errors import InputError
from minispeech.features import MELS, griffin_lim
from minispeech.synthesize import Synthesizer, _Spoken
from minispeech.training.logs import read_log
from minispeech.vocode import Vocoder

BOTH = pytest.mark.parametrize("model", ["tacotron", "diffspeech"])


def test_symbols():
    assert text.split_symbols(" E\u0301’a\t中 ", False) == list("é'a 中")
    assert text.symbols.ordered({"b", "<pad>", "z", "AH0"}) == [*text.SPECIAL, "AH0", "b", "z"]


def test_long_text_is_cut_at_the_best_place():
    def cut(line, limit):
        return ["".join(piece) for piece in text.pieces(list(line), limit)]

    assert cut("one. two, three four five", 12) == ["one.", "two,", "three four", "five"]
    assert cut("it is 3.14 now", 11) == ["it is 3.14", "now"] and cut("你好。再见了", 4) == ["你好。", "再见了"]
    for seed in range(50):
        line = " ".join("".join(random.Random(seed).choices("abc  .,", k=80)).split())
        assert max(map(len, cut(line, 9))) <= 9
        assert [c for c in "".join(cut(line, 9)) if c.isalpha()] == [c for c in line if c.isalpha()]


def test_batches_hold_every_sentence_once_within_the_frame_limit(corpus):
    tokenizer = text.Tokenizer()
    clips = sentences.load(read_corpus(corpus), MELS["16k"], tokenizer)
    tokenizer.learn(u.text for u in clips.utterances)
    source = sentences.SentenceBatches(clips, tokenizer, [f"v{n}" for n in range(1, 9)], max_frames=500)
    for epoch in (0, 3):
        batches = [source.batch(index, epoch, 0, None) for index in range(len(source))]
        assert sorted(torch.cat([batch[3] for batch in batches]).tolist()) == sorted(clips.lengths)
        assert max(batch[4].numel() for batch in batches) <= 500 * 1.07


@BOTH
def test_output_is_seeded_and_ignores_the_rest_of_the_batch(trained, model):
    together = Synthesizer(trained(model)).mels(["salo fila osa", "osa"], "v2")[1]
    np.testing.assert_allclose(together, Synthesizer(trained(model)).mels(["Osa"], "v2")[0], atol=1e-3)
    assert not np.array_equal(*(Synthesizer(trained(model), seed=seed).mels(["osa"], "v2")[0] for seed in (0, 1)))


@BOTH
def test_the_command(trained, model, tmp_path, capsys):
    (tmp_path / "lines.txt").write_text("salo 42\r\n\r\n?!\r\n" + "osa " * 12, "utf-16")
    with pytest.raises(SystemExit, match="2"):
        main(
            f"synthesize {trained(model)} --text-file {tmp_path}/lines.txt --speaker v1 "
            f"--out {tmp_path}/o --save-mel".split()
        )
    printed = capsys.readouterr().err
    assert "never saw: '2' '4'" in printed and "lines.txt:3: nothing to say" in printed
    assert sorted(path.name for path in (tmp_path / "o").iterdir()) == ["0001.npy", "0001.wav", "0003.npy", "0003.wav"]
    assert np.load(tmp_path / "o/0001.npy").shape == (80, sf.info(tmp_path / "o/0001.wav").frames // 256)


def test_refusals_and_the_step_cap(trained, capsys):
    synthesizer = Synthesizer(trained("tacotron"))
    for speaker in (None, "nobody"):
        with pytest.raises(InputError, match="choose --speaker from 'v1', 'v2'"):
            synthesizer("osa", speaker)
    with pytest.raises(InputError, match="nothing to say"):
        synthesizer("123", "v1")
    with pytest.raises(InputError, match="no speed, pitch or sampling control"):
        Synthesizer(trained("tacotron"), speed=2)
    torch.nn.init.constant_(synthesizer._model.to_stop.bias, -99)
    assert len(synthesizer.mels(["osa"], "v1")[0]) == 100 and "step cap" in capsys.readouterr().err


def test_diffspeech_controls(trained):
    def mel(**controls):
        return Synthesizer(trained("diffspeech"), **controls).mels(["salo fila osa"], "v1")[0]

    assert len(mel(speed=0.5)) == pytest.approx(2 * len(mel()), abs=2)
    variants = [mel(), mel(sampling_steps=2), mel(sampling_steps=0)]
    assert len({variant.shape for variant in variants}) == 1 and len({variant.tobytes() for variant in variants}) == 3
    synthesizer, heard = Synthesizer(trained("diffspeech"), semitones=12), []
    auxiliary = synthesizer._model.auxiliary
    torch.nn.init.zeros_(auxiliary.pitch.out.weight)
    auxiliary.pitch.out.bias.data = torch.tensor([0.0, 1.0])  # voiced, at 150 Hz
    decode = auxiliary.decode
    auxiliary.decode = lambda states, f0_hz, mask: heard.append(f0_hz) or decode(states, f0_hz, mask)
    synthesizer.mels(["osa"], "v1")
    assert heard[0].unique().tolist() == [300]


def test_diffspeech_is_usable_before_its_second_stage_and_never_goes_back(corpus, tmp_path):
    train("diffspeech", corpus, tmp_path, "--steps", 4, "--validate-every", 1, "--keep", 9)
    early = tmp_path / "step-00000002.pt"
    np.testing.assert_array_equal(*(Synthesizer(early, sampling_steps=n).mels(["osa"], "v1")[0] for n in (None, 0)))
    train("diffspeech", corpus, tmp_path, "--steps", 12, "--keep", 9)
    before, after = weights(early), weights(tmp_path / "last.pt")
    assert {name.split(".")[0] for name in after if not torch.equal(before[name], after[name])} == {
        "denoiser",
        "denoiser_trained",
    }


@BOTH
def test_a_new_voice_from_a_trained_model(trained, corpus, tmp_path, model, capsys):
    shutil.copytree(corpus / "v3", tmp_path / "voices/new")
    run = train(model, tmp_path / "voices", tmp_path / "run", "--init", trained(model), "--steps", 1, "--lr", 1e-9)
    assert "speakers.weight['new']\n" in capsys.readouterr().err
    old, new = checkpoint.load(trained(model)), checkpoint.load(run / "best.pt")
    (table,) = (name for name in new["model"] if name.endswith("symbols.weight"))
    torch.testing.assert_close(old["model"][table], new["model"][table])
    main(f"evaluate {run}/best.pt --data {tmp_path}/voices".split())  # one voice needs no name
    scores = json.loads(capsys.readouterr().out)
    assert (
        scores["utterances"] == 6
        and scores["mcd_db"] > 0
        and {"length_error_percent", "pitch_error_cents"} < scores.keys()
    )


def test_phonemes_the_papers_attention_and_vocoder_features(corpus, tmp_path, capsys):
    rows = [f"{path}|M IY1 N AA0" for path in sorted(corpus.glob("v1/wavs/*.wav"))]
    (tmp_path / "list.txt").write_text("\n".join(rows))
    run = train(
        "tacotron",
        tmp_path / "list.txt",
        tmp_path / "run",
        "--steps",
        1,
        "--phonemes",
        "--features",
        "hifigan",
        "--set",
        "attention=location",
        "r=3",
    )
    synthesizer = Synthesizer(run / "best.pt")
    assert (
        synthesizer.symbols[3:] == ["AA0", "IY1", "M", "N"] and synthesizer.rate == 22050 and len(synthesizer("N AA0"))
    )
    assert "attention is not forming" in capsys.readouterr().err


def synthesize(model, *arguments):
    main(["synthesize", str(model), "--speaker", "v1", *map(str, arguments)])


def test_an_article_has_its_pauses_and_one_level(trained, monkeypatch):
    synthesizer = Synthesizer(trained("diffspeech"), sampling_steps=0)
    levels = iter([0.01, 0.1, 1, 3])
    monkeypatch.setattr(synthesizer, "_to_wave", lambda mel: next(levels) * np.cos(np.arange(4096, dtype="f")))
    waves = list(synthesizer.stream("* * *\nSalo\nfila. Osa.\n\nMinami.\n\n* * *\n\nFila\n", "v1"))
    assert [(len(wave) - 4096) / 16000 for wave in waves] == [0, 0.35, 0.85, 1.85]
    assert [20 * np.log10(wave[-4096:].std()) for wave in waves] == pytest.approx([-22] * 4, abs=0.05)


def test_an_endless_text_is_read_as_it_is_needed(trained):
    lines = iter(["Salo fila."] * 1000)
    waves = Synthesizer(trained("diffspeech"), sampling_steps=0).stream(lines, "v1")
    assert next(waves).any() and len(list(lines)) == 998


def test_a_long_mel_is_vocoded_from_pause_to_pause(trained, monkeypatch):
    synthesizer = Synthesizer(trained("diffspeech"), sampling_steps=0)
    (mel,) = synthesizer.mels(["salo fila osa. " * 60], "v1")
    sizes = []
    monkeypatch.setattr(synthesizer, "_to_wave", lambda part: sizes.append(len(part)) or np.ones(256 * len(part)))
    assert len(synthesizer.vocode(mel)) == 256 * len(mel) and max(sizes) < len(mel) / 20


def test_one_file_from_standard_input(trained, tmp_path, monkeypatch, capsys):
    article = "Salo\r\nfila. 42.\r\n\r\nOsa."
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(article.encode("utf-8-sig"))))
    synthesize(trained("diffspeech"), "--text-file", "-", "--out-file", tmp_path / "new/a.flac")
    assert "'42.': skipped" in (printed := capsys.readouterr().err) and "cannot read digits" in printed
    expected = np.concatenate(list(Synthesizer(trained("diffspeech")).stream("Salo fila.\n\nOsa.", "v1")))
    assert sf.info(tmp_path / "new/a.flac").format == "FLAC"
    np.testing.assert_allclose(sf.read(tmp_path / "new/a.flac")[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--text 42 --out-file a.wav", "nothing to say"),
        ("--text osa --out-file a.txt", "not a format that can be written"),
        ("--text osa --out-file a.wav --save-mel", "use --out DIR"),
        ("--text osa --out-file mine.wav", "add --overwrite"),
        ("--text osa --out-file a.wav --lexicon none.txt", "none.txt"),
        ("--text-file - --out-file a.wav", "not UTF-8"),
    ],
)
def test_a_refusal_writes_nothing(trained, tmp_path, monkeypatch, capsys, arguments, message):
    model = trained("diffspeech")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9")))
    (tmp_path / "mine.wav").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        synthesize(model, *arguments.split())
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.wav": "mine"}


def test_a_shorter_text_leaves_none_of_the_firsts_files(trained, tmp_path):
    (tmp_path / "0009.wav").write_text("the user's")
    synthesize(trained("diffspeech"), "--text", "osa\nsalo\nfila", "--out", tmp_path, "--save-mel")
    synthesize(trained("diffspeech"), "--text", "salo", "--out", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0001.wav", "0009.wav"]


def test_the_checkpoint_remembers_its_language_and_lexicon(corpus, tmp_path, capsys):
    (tmp_path / "words.txt").write_text("minami /ˈdɑːd/\nxyz osa", "utf-8")
    options = ["--language", "en-us", "--lexicon", tmp_path / "words.txt"]
    run = train("diffspeech", corpus / "v1", tmp_path / "run", "--steps", 1, *options)
    train("diffspeech", corpus / "v1", run, "--steps", 2, *options)
    with pytest.raises(SystemExit, match="2"):
        train("diffspeech", corpus / "v1", run, "--steps", 3, "--language", "it")
    assert "language was 'en-us', is now 'it'" in capsys.readouterr().err

    synthesizer = Synthesizer(run / "best.pt")
    assert synthesizer.language == "en-us" and "d" in synthesizer.symbols  # the demo corpus has no d
    np.testing.assert_array_equal(*synthesizer.mels(["xyz 2", "osa two"]))
    np.testing.assert_array_equal(*Synthesizer(run / "best.pt", lexicon={"XYZ": "fila"}).mels(["xyz", "fila"]))
    assert not np.array_equal(*synthesizer.mels(["xyz", "fila"]))


def test_validation_speakers_must_be_in_training(corpus, capsys):
    clips = sentences.load(read_corpus(corpus), MELS["16k"], text.Tokenizer())
    clips.utterances = [replace(u, split="valid" if u.speaker == "v8" else "train") for u in clips.utterances]
    kept, valid = sentences.split(clips)
    assert "the dev split has only other speakers" in capsys.readouterr().err
    assert len(valid) and len(kept) + len(valid) == 42 and "v8" not in (kept + valid).groups(lambda u: u.speaker)
    with pytest.raises(InputError, match="no validation speaker is in training .* leave it out"):
        sentences.split(kept, clips.where(lambda u: u.speaker == "v8"))


def test_a_reduction_factor_longer_than_the_clips_is_refused(corpus, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        train("tacotron", corpus, tmp_path, "--steps", 1, "--set", "r=200")
    assert "--set r=200" in capsys.readouterr().err


def test_features_beside_init_are_not_dropped_in_silence(trained, corpus, tmp_path, capsys):
    train("diffspeech", corpus, tmp_path, "--steps", 1, "--init", trained("diffspeech"), "--features", "hifigan")
    assert "--features is not used" in capsys.readouterr().err and Synthesizer(tmp_path / "best.pt").rate == 16000


def test_the_second_stage_has_its_own_rate_and_decay_across_a_resume(corpus, tmp_path):
    options = "--steps 10 --optimizer adam --lr 0.001 --warmup-steps 0 --decay step --decay-every 4 --log-every 1"
    options += " --diffusion-lr 0.008 --diffusion-decay-every 2 --save-every 7 --keep 9"
    expected = [0.001] * 4 + [0.0005] + [0.008, 0.008, 0.004, 0.004, 0.002]
    for resume in ([], ["--resume", tmp_path / "step-00000007.pt"]):
        train("diffspeech", corpus, tmp_path, *options.split(), *resume)
        assert [row["lr"] for row in read_log(tmp_path) if "lr" in row] == pytest.approx(expected)


def test_a_run_shows_what_trimming_kept(trained):
    samples = trained("diffspeech").parent / "samples"
    last_end_s = float((samples / "kept.txt").read_text().splitlines()[-1].split()[1])
    assert sf.info(samples / "kept.wav").duration > last_end_s > 0 and (samples / "kept.png").exists()


def test_a_pause_is_lengthened_only_where_the_model_made_one_at_a_comma(trained):
    synthesizer = Synthesizer(trained("diffspeech"))
    piece = list("a, b,c d")
    levels = [0, 0, -4, -5, 0, -1, 0, -6, 0, 0]  # a frame for each token; the second comma is loud
    spoken = _Spoken(torch.tensor(levels).float()[:, None].repeat(1, 80), torch.arange(10) - 1)
    silence = [np.log(1e-3)] * 6  # 0.1 s
    assert synthesizer._with_longer_commas(piece, spoken)[:, 0] == pytest.approx(levels[:3] + silence + levels[3:])


@BOTH
def test_each_frame_knows_its_symbol(trained, model):
    spoken, _ = Synthesizer(trained(model))._generate([list("osa"), list("salo fila")], 0)
    assert len(spoken.path) == len(spoken.mel) and -1 <= spoken.path.min() < spoken.path.max() <= 3


def test_the_choice_of_vocoder(trained, corpus, tmp_path, capsys):
    (mel,) = Synthesizer(trained("diffspeech")).mels(["salo fila"], "v1")
    by_vocoder = Vocoder().from_mel(mel)
    choices = {"": by_vocoder, "--vocoder shipped": by_vocoder}
    choices["--vocoder griffin-lim"] = griffin_lim(mel, MELS["16k"]).numpy()
    for choice, expected in choices.items():
        synthesize(trained("diffspeech"), "--text", "salo fila", "--out", tmp_path, *choice.split(maxsplit=1))
        assert np.corrcoef(sf.read(tmp_path / "0001.wav")[0], expected)[0, 1] > 0.999

    other = train("diffspeech", corpus / "v1", tmp_path / "run", "--steps", 1, "--features", "hifigan") / "best.pt"
    with pytest.raises(InputError, match="a vocoder for other mels"):
        Synthesizer(other, vocoder="shipped")

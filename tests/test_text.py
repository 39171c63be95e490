import doctest
import random
import re
import sys

import pytest

from minispeech import text
from minispeech.errors import InputError
from minispeech.text import Tokenizer, english, phonemes, prose, tokenizer
from minispeech.text.lexicon import parse_lexicon

PANGRAM = "The quick brown fox jumps over the lazy dog, and a shy boy thinks of his huge yellow garage."


def learnt(*texts, times=20, **options):
    """A tokenizer whose corpus holds each of the texts often."""
    made = Tokenizer(**options)
    made.learn(line + " " * copy for line in texts for copy in range(times))
    return made


def read(made, line, limit=999):
    return "|".join("".join(piece) for piece in made.pieces(line, limit))


def said(line, language="en-us", **lexicon):
    return "".join(Tokenizer(language=language, lexicon=lexicon).split(line))


@pytest.mark.parametrize("module", [english, tokenizer])
def test_the_examples_in_docstrings(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


# English


WRITTEN_AND_SAID = """
$1, $20, $0.99, $3.01, $5.00 | one dollar, twenty dollars, ninety-nine cents, three dollars and one cent, five dollars
£3.5 million or 20€ or $2bn | three point five million pounds or twenty euros or two billion dollars
a $5 bill, $10-20, $1987 | a five dollar bill, ten to twenty dollars, one thousand nine hundred eighty-seven dollars
1900, 1905, 2000, 2007, 2024 | nineteen hundred, nineteen oh five, two thousand, two thousand seven, twenty twenty-four
in 1987 things changed | in nineteen eighty-seven things changed
1250 people, 1,987 | one thousand two hundred fifty people, one thousand nine hundred eighty-seven
the 1980s, '90s, 1914-18 | the nineteen eighties, nineties, nineteen fourteen to eighteen
1st, 12th, 22nd, 40th, 103rd | first, twelfth, twenty-second, fortieth, one hundred third
3:45 pm, 10:00, 7am, 9:05 a.m., 14:30 | three forty-five P.M, ten o'clock, seven A.M, nine oh five A.M, fourteen thirty
I am 5 amps, 2:1 | I am five amps, two to one
4 July, Jan. 5, May 3-5 | the fourth of July, January fifth, May third to fifth
2020-03-16 or 16/3/2020 | March sixteenth, twenty twenty or March sixteenth, twenty twenty
3/4/2020 | three, four, twenty twenty
3.14, .5, -5°C, 007 | three point one four, point five, minus five degrees Celsius, zero zero seven
10-20%, 1 kg, 5km, a 6-ft man | ten to twenty percent, one kilogram, five kilometers, a six foot man
1/2, 2 3/4, 1½, 24/7 | one half, two and three quarters, one and a half, twenty-four seven
555-0123, 500-1000 | five five five, zero one two three, five hundred to one thousand
mp3, COVID-19, v1.2.3, No. 5, #1 | mp three, COVID-nineteen, v one point two point three, number five, number one
Henry VIII, World War II, Then I left | Henry the eighth, World War two, Then I left
Mr. and Mrs. Lee Jr. met Prof. Wu | Mister and Missus Lee Junior met Professor Wu
Dr. Ng of St. Paul, Elm St. or 12 Oak Dr. | Doctor Ng of Saint Paul, Elm Street or twelve Oak Drive
3x, 5x7, 6'2", 50p, call 911 | three times, five by seven, six foot two, fifty pence, call nine one one
e.g. R&D and/or us vs. them. No. | for example R and D and or us versus them. No.
"""


@pytest.mark.parametrize("row", WRITTEN_AND_SAID.strip().splitlines(), ids=lambda row: row[:12])
def test_english_is_written_out(row):
    written, expected = row.split(" | ")
    assert english.write_out(written) == expected


def test_numbers_sound_as_espeak_reads_their_digits():
    def sounds(words):
        joined = "".join(phoneme for word in phonemes.phonemize(words, "en-us") for phoneme in word)
        return re.sub("[ˈˌː]", "", joined).translate(str.maketrans("ɾɪᵻ", "təə")).replace("ɹɹ", "ɹ")

    rng = random.Random(0)
    for n in [*range(120), *(rng.randrange(2000, 10 ** rng.randint(4, 12)) for _ in range(100))]:
        assert sounds(english.cardinal(n)) == sounds(str(n)), n
    for n in range(1, 100):
        ending = "th" if 10 < n < 14 else {1: "st", 2: "nd", 3: "rd"}.get(n % 10, "th")
        assert sounds(english.ordinal(str(n))) == sounds(f"{n}{ending}"), n


def test_no_digit_is_left_and_no_text_fails():
    parts = [
        *"0123456789" * 2,
        *"$£€%.,:/-– '½°(\0…\udce9",
        " ",
        " ",
        "th",
        "am",
        "May ",
        "km",
        "Dr. ",
        "19",
        "s",
        "9" * 20,
    ]
    made = learnt(PANGRAM, language="en-us", lexicon={"May": "/meɪ/"})
    for seed in range(600):
        line = "".join(random.Random(seed).choices(parts, k=8))
        assert not re.search("[0-9]", english.write_out(line)), line
        assert all(set(piece) <= set(made.symbols) and len(piece) <= 31 for piece in made.pieces(line, 30)), line


# Sentences


@pytest.mark.parametrize(
    "line",
    [
        "Mr. Lee met Dr. Wu.|They left at 3 p.m.|It cost $3.50!|Why?",
        'J. A. Smith, of the U.S. Army, asked "Why?" and left.|"Go."|(He did.)|No. 5 won.|No.|Not yet.',
        "Pears, plums, etc.|The rest, e.g. Kent's, went in 1987.|Sad.",
        "no capitals here.|mr. lee came.|good.",
    ],
)
def test_sentences_end_where_a_reader_would_stop(line):
    assert prose.split_sentences(line.replace("|", " ")) == line.split("|")


def test_sentences_in_other_languages():
    assert prose.split_sentences("Am 3. Mai kam er. Gut.", "de") == ["Am 3. Mai kam er.", "Gut."]
    assert prose.split_sentences("你好。再见！") == ["你好。", "再见！"]


def test_an_article_is_unwrapped_wherever_it_was_wrapped():
    article = "# A title\nOne well-\nknown line of Mr.\nLee's.[2] [Two](http://a.b).\n\n\n * * *\nThree\n- four\n- five"
    assert list(prose.sentences([article])) == [
        ("A title", "paragraph"),
        ("One well-known line of Mr. Lee's.", "sentence"),
        ("Two.", "paragraph"),
        ("", "section"),
        ("Three", "paragraph"),
        ("four", "paragraph"),
        ("five", "paragraph"),
    ]
    line = 'Dr. J. A. Lee came at 3 p.m. The U.S. Army said "Go." He went, etc. and so on. Why? No. 5 knows.'
    for seed in range(50):
        rng = random.Random(seed)
        wrapped = "".join(word + rng.choice(" \n") for word in line.split())
        assert [found.text for found in prose.sentences([wrapped])] == prose.split_sentences(line)


def test_text_without_stops_comes_in_bounded_parts():
    parts = [found.text for found in prose.sentences(["word " * 1000] * 3)]
    assert max(map(len, parts)) <= prose.MAX_SENTENCE_CHARACTERS and " ".join(parts).split() == ["word"] * 3000


def test_long_text_is_never_cut_after_a_title():
    assert read(learnt(PANGRAM), "So we saw Mr. Smith there", 16) == "so we saw|mr. smith there"
    assert read(learnt(PANGRAM), "Figs etc. So we saw Dr. Wu", 14) == "figs etc.|so we saw|dr. wu"


# Characters


def test_no_word_is_mangled():
    made = learnt(PANGRAM)
    assert read(made, "Café and/or naïve;done") == "cafe and or naive done"
    assert read(made, "“Straße”, ﬁne (Łódź). Don’t") == "strasse, fine lodz. dont"
    assert made.doubts("Café and/or naïve;done") == []
    assert "never saw: '%' 'я'" in made.doubts("я a%")[0]


def test_what_the_corpus_barely_holds():
    made = Tokenizer()
    warnings = made.learn([PANGRAM + " " * copy for copy in range(20)] + ["A café; in 1908, ж."])
    assert "'0' '1' '8' '9' 'ж' under 20 times" in warnings[0] and "é" not in warnings[0]
    assert "1 of the transcripts have numbers" in warnings[1]
    assert read(made, "café; so") == "cafe so" and read(learnt("café; so"), "café; so") == "café; so"
    assert "barely held 'ж'" in made.doubts("ж")[0]
    assert "cannot read digits" in made.doubts("In 19 days")[-1]


def test_digits_that_are_tones_are_no_numbers():
    made = learnt("ni3 hao3")
    assert made.doubts("hao3") == [] and "cannot read digits" in made.doubts("ni3 3")[0]


def test_turkish_capitals():
    assert read(learnt("Işık iyi, İzmir"), "IŞIK İyi") == "ışık iyi"
    assert read(learnt("It is in Yıldız, " + "i" * 30), "It İs") == "it is"
    assert said("IRMAK İLE IŞIK", "tr") == said("ırmak ile ışık", "tr")


# Phonemes


def test_a_token_is_a_sound_with_its_stress_or_a_gap():
    split = Tokenizer(language="en-us").split
    assert split("Join, little star") == [
        "dʒ",
        "ˈɔɪ",
        "n",
        ",",
        "l",
        "ˈɪ",
        "ɾ",
        "ə",
        "l",
        " ",
        "s",
        "t",
        "ˈɑː",
        "ɹ",
        ".",
    ]
    assert said('"Stop!" (he said) -- twice... ok?!') == "stˈɑːp!hiː sˈɛd,twˈaɪs,ˌoʊkˈeɪ?"
    assert said("*one*\0two;three") == said("one two; three")
    assert "ˈeɪ" in said("Vitamin A is good") and said("https://a.org") == said("a.org")
    assert said("THIS IS IT") == said("this is it")
    assert said("Dr. Lee paid $20 in 1987.") == said("Doctor Lee paid twenty dollars in nineteen eighty-seven")
    assert "(" not in said("Das Team, am 3. Mai", "de") and said("Das Team, am 3. Mai", "de").count(".") == 1


@pytest.mark.parametrize(
    "symbol, nearest",
    [("ˌuː", "ˈuː"), ("ˈi", "ˈiː"), ("n̩", "ə n"), ("ˈɑ̃", "ˈɑː"), ("x", "k"), ("ˈɔɪ", "ˈɔː ɪ"), ("?", "."), ("ʘ", "")],
)
def test_the_nearest_known_phoneme(symbol, nearest):
    known = {"uː", "ˈuː", "ˈiː", "ə", "n", "ˈɑː", "k", "ˈɔː", "ɪ", "."}
    assert phonemes.nearest_phonemes(symbol, known) == (nearest.split() or None)


def test_a_rare_phoneme_trains_its_neighbour():
    made = Tokenizer(language="en-us")
    assert made.learn([*(f"A lock{' ' * copy}" for copy in range(20)), "A loch?"]) == []
    assert "x" not in made.symbols and made("A loch?") == made("A lock.")
    assert "never saw: 'm'" in made.doubts("A mock")[0]


def test_phonemes_are_cut_at_sentences_then_clauses():
    made = learnt(PANGRAM, "A dog.", language="en-us")
    assert read(made, "Dog. Dog, dog dog dog dog", 12) == "dˈɑːɡ.|dˈɑːɡ,|dˈɑːɡ dˈɑːɡ dˈɑːɡ,|dˈɑːɡ."


def test_refusals(monkeypatch):
    with pytest.raises(InputError, match="--language en: .* en-gb, .*en-us"):
        Tokenizer(language="en")
    with pytest.raises(InputError, match="give one"):
        Tokenizer(language="en-us", phonemes=True)
    monkeypatch.setitem(sys.modules, "espeakng_loader", None)
    with pytest.raises(InputError, match=r"\[text\] extra: pip install phonemizer espeakng-loader"):
        Tokenizer(language="sv")


# The lexicon


def test_a_lexicon_file():
    lines = ["# names", "", "SQL  sequel", "New York\tnoo york", "C++ = see plus plus", "SQL sequel"]
    assert parse_lexicon(lines, "f") == {"SQL": "sequel", "New York": "noo york", "C++": "see plus plus"}
    for bad, message in (["a b", "alone"], "f:2: 'alone' is not a word and"), (["a b", "a c"], "f:2: 'a' already"):
        with pytest.raises(InputError, match=message):
            parse_lexicon(bad, "f")


def test_a_lexicon_replaces_whole_words():
    lexicon = {"don": "dawn", "US": "you ess", "us": "uss", "new": "noo", "new york": "enwy", "東京": "とうきょう"}
    made = Tokenizer(lexicon=lexicon)
    line = "Don’s DON don't donate, US us, New York new 東京へ"
    assert "".join(made.split(line)) == "dawn's dawn don't donate, you ess uss, enwy noo とうきょうへ"
    assert Tokenizer(phonemes=True, lexicon={"hi": "HH AY1"}).split("Hi, AH0") == ["HH", "AY1", ",", "AH0"]


def test_a_lexicon_with_a_language():
    assert said("Use SQL", SQL="sequel") == said("Use sequel")
    assert said("The Aoife's cat", Aoife="/ˈiː.fə/") == "ðɪ ˈiːfəz kˈæt."
    assert said("Ask Dr. Rhys's son", Rhys="ˈriːs").startswith("ˈæsk dˈɑːktɚ ɹˈiːsɪz ")
    assert phonemes.parse_ipa("/təˈmeɪ.toʊ dʒ/", "en-us") == ("t", "ə", "m", "ˈeɪ", "t", "oʊ", "dʒ")
    for options, entry in (dict(language="en-us"), "T AH0"), (dict(language="en-us"), "/./"), ({}, "/tə/"):
        with pytest.raises(InputError, match="--lexicon: 'to'"):
            Tokenizer(**options, lexicon={"to": entry})


def test_fine_tuning_keeps_symbols_only_of_the_same_kind():
    old = learnt("xyz", lexicon={"a": "b"}).config()
    made = Tokenizer.from_config(old, lexicon={"c": "d"})
    assert made.learn(["x"], inherited=old) == [] and made.symbols == [*text.SPECIAL, *"xyz"]
    assert made.split("a c") == list("b d")
    made = Tokenizer.from_config(old, language="en-us")
    made.learn(["see"], inherited=old)
    assert made.symbols == [*text.SPECIAL, ".", "s", "ˈiː"] and not made.config()["lexicon"]

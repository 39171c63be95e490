import random

import pytest

from minispeech.text import prose


def split(line, language="en-us"):
    return [sentence.text for sentence in prose.split_sentences(line, language)]


@pytest.mark.parametrize(
    "line",
    [
        "Mr. Lee met Dr. Wu.|They left at 3 p.m.|It cost $3.50!|Why?",
        'J. A. Smith, of the U.S. Army, asked "Why?" and left.|"Go."|(He did.)|No. 5 won.|No.|Not yet.',
        "Pears, plums, etc.|The rest, e.g. Kent's, went in 1987.|Sad.",
        "Pens, etc.|Rain fell at 5 p.m.|Dinner at Acme Inc.|Nobody came by 5 p.m. Monday.",
        "He said no.|5 people saw fig. 3.|Take vitamin C.|Smith et al. (2020) agree.",
        "no capitals here.|mr. lee came.|good.",
    ],
)
def test_sentences_end_where_a_reader_would_stop(line):
    assert split(line.replace("|", " ")) == line.split("|")


@pytest.mark.parametrize(
    "language, line",
    [
        ("de", "Am 3. Mai kam Nr. 4 mit ca. 5 Leuten, z. B. Ute.|Es waren 25.|Dann Äpfel usw.|Gut."),
        ("fr-fr", "« Pourquoi ? » dit M. Roy, p. 5.|Bien."),
        ("es", "La Dra. Ruiz vive en EE. UU. y lee la pág. 5.|¿Sí?"),
        ("ru", "Он жил в г. Москве, ул. Ленина и т. д.|Потом ушёл."),
        ("cmn", "你好。|他说：「走！」|再见"),
        ("hi", "डॉ. शर्मा आए।|ठीक॥|हाँ"),
        ("ur", "یہ گھر ہے۔|وہ باغ ہے۔"),
        ("hy", "Սա տուն է։|Այո։"),
        ("am", "ቤት ነው።|ዛፍ ነው።"),
    ],
)
def test_sentences_in_other_languages(language, line):
    assert split(line.replace("|", " "), language) == line.split("|")


def test_only_a_question_for_yes_or_no_rises():
    for line in "Is it?", "“You did?”", "When he comes, will you go?", "Do you know why?":
        assert prose.rises(line, "en-us") and not prose.rises(line, "de") and not prose.rises(line, None)
    for line in "It is.", "What is it, John?", "And to whom?", "Tell me, how?", '"Is it?" he asked.':
        assert not prose.rises(line, "en-us")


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
        assert [found.text for found in prose.sentences([wrapped])] == split(line)


def test_text_without_stops_comes_in_bounded_parts():
    parts = [found.text for found in prose.sentences(["word " * 1000] * 3)]
    assert max(map(len, parts)) <= prose.MAX_SENTENCE_CHARACTERS and " ".join(parts).split() == ["word"] * 3000


PASTED_AND_PLAIN = {
    "The o\ufb03ce, ＡＢ１, 𝐛𝐨𝐥𝐝, soft\u00adly\u200b": "The office, AB1, bold, softly",
    "trou-\nble co\u00ad\noperate state-of-the-\nart pre-\nand": "trouble cooperate state-of-the-art pre- and",
    "Anglo-\nSaxon 1990-\n95 很\n长": "Anglo-Saxon 1990-95 很长",
    'See [the\nmap](https://a.org/Map_(town) "A map") and ![it](i.png)[^1]': "See the map and it",
    "> Quoted\n> twice.\n\n[1]: https://a.org": "Quoted twice.",
    "| A | B |\n|---|--:|\n| 1 | <5 |": "A, B|1, <5",
    "```python\nx = 1\n```\n- [x] done": "x = 1|done",
    '<h1 id="a">Hi</h1><p>One <b>two</b>,<br>5&nbsp;&amp; <a\nhref="x">six</a>.</p>': "Hi|One two, 5 & six.",
    "<head><style>\np { color: red }\n</style>\n<!-- a\n\nb --><script>if (a<b) go()</script>Hi": "Hi",
    "If a<b and c>d, x[2] is <Enter> or &lt;b&gt;": "If a<b and c>d, x[2] is Enter or < b>",
    "<script> tags are run.\nNext": "script tags are run.|Next",
    "CHAPTER IV\nIt was late.": "CHAPTER IV|It was late.",
}


@pytest.mark.parametrize("pasted", PASTED_AND_PLAIN, ids=range(len(PASTED_AND_PLAIN)))
def test_text_as_people_paste_it(pasted):
    for lines in [pasted], pasted.splitlines(keepends=True):
        assert "|".join(sentence.text for sentence in prose.sentences(lines)) == PASTED_AND_PLAIN[pasted]


def test_a_long_line_of_any_one_thing_comes_out_bounded():
    """A pattern that is quadratic in the line would take minutes here."""
    for part in [".", " ", "a", "1 ", "[", "[a](", "<a ", "<!--", "><script>", "- ", "|", "> ", "&", "!", "。"]:
        found = prose.sentences([f"ab {part * (20_000 // len(part))}x"])
        assert all(len(sentence.text) <= prose.MAX_SENTENCE_CHARACTERS for sentence in found)

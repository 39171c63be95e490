"""From text as people paste it to plain sentences, and where its paragraphs and sections end.

Every pattern here is bounded or anchored, since a line may be of any length. Sentences come out bounded.
"""

import html
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

MAX_SENTENCE_CHARACTERS = 1000  # text with no full stops is cut at a comma or a space
CONTEXT = 30  # characters on either side of a mark that tell whether it ends a sentence
PLACEHOLDER = "\ue000"  # private use: stands for a word whose phonemes the lexicon gives
CAPITAL = f"[A-ZÀ-ÖØ-Þ{PLACEHOLDER}]"
MONTHS = "January February March April May June July August September October November December".split()

BLOCK_TAG = "p|div|h[1-6]|li|[ou]l|d[ltd]|tr|table|blockquote|pre|hr|title|section|article|header|footer|nav|figcaption"
OTHER_TAG = (
    "a|b|i|u|s|q|em|strong|span|code|kbd|small|mark|abbr|cite|del|ins|su[bp]|font|img|br|t[dh]|thead|tbody|caption|"
    "html|head|body|main|aside|figure|center|label|button|time|details|summary|meta|link"
)
ATTRIBUTES = r"(?:\s[^<>=]{,99}=[^<>]{,999})?\s?/?>"  # without =, "a<b and c>d" would hold a tag
LINK_ADDRESS = r"\((?:[^\s()]|\([^\s()]*\))*(?:\s+[\"'][^\n\[]{,200}?[\"'])?\)"  # with brackets in it, or a title
LINK_LABEL = r"(?<!\d\])(?<!\[[a-z]\])\[[\w -]+\]"  # but m[i][j] is no link
UNSPACED = "[\u0e00-\u0e7f\u3000-\u9fff\uff00-\uff65]"  # Thai, Chinese and Japanese
# A hyphen at a line's end belongs to the word after or before one of these. Any other is the typesetter's.
COMPOUND_START = (
    "well|self|half|non|ill|high|low|long|short|full|old|so|all|one|two|three|four|five|six|first|second|third|twenty|"
    "thirty|forty|fifty|sixty|seventy|eighty|ninety|good|best|real|open|cross|world|left|right|hard|far"
)
COMPOUND_END = (
    "based|known|like|free|made|term|time|scale|level|related|specific|friendly|looking|year|old|up|off|and|or"
)
CLEANING: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # HTML and Markdown. Of a link only the words are read.
    (r"(?is)<!--(?:(?!<!--).)*?-->|<(script|style)\b(?:(?!<\1).)*?</\1>|<[!?](?:doctype|xml)[^<>]*>", ""),
    (rf"(?i)</?(?:{BLOCK_TAG}){ATTRIBUTES}", "\n\n"),
    (r"(?i)<br ?/?>", " "),
    (r"(?i)</t[dh]>(?=\s?<t[dh])", ", "),
    (r"(?i)<sup>(?=[-−\d])", "^"),
    (rf"(?i)</?(?:{OTHER_TAG}){ATTRIBUTES}|</[\w:-]+>|<[\w:-]+ [\w:-]+=[\"'][^<>]*>", ""),
    (r"(?<!\w)<([^\W\d][^\s<>]*)>", r"\1"),  # <Enter>, <bob@example.org>
    (
        rf"!?\[([^\[\]]*)\](?:{LINK_ADDRESS}|{LINK_LABEL})",
        r"\1",
    ),
    (r"~~|\\(?=[*_#\[\]])", ""),
    (r"&#?\w{1,31};", lambda entity: html.unescape(entity[0]).replace("<", "< ")),  # so that it never opens a tag
    # Unicode's compatibility forms, such as ligatures. Raised digits, º and Thai's am would lose their sense.
    (r"[¼-¾⅐-⅞]", r" \g<0>"),
    (
        r"(?:[^\W\x00-\x7f²³¹ªº⁰-⁹ำຳ]|[℃℉㎀-㏟＄-＆＊＋－／＜-＞＠～￠-￦])+",
        lambda run: unicodedata.normalize("NFKC", run[0]),
    ),
    (r"⁄", "/"),
    (r"(?<=\w)[ʼ´`](?=[a-z])", "'"),
    (r"(?<=[\u0900-\u09ff]) ?\|", "।"),  # as the danda is often typed
    (r"[‐‑]|\u00ad(?=\r?\n|$)", "-"),
    (r"[\u00ad\u200b\u200d\u200e\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]", ""),  # invisible
    (r"^[\uf000-\uf0ff] ", "• "),  # the bullet of a symbol font
    (r"[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\ud800-\uf8ff]", " "),  # control, surrogate and private use
    # Digits in groups. Plain spaces may be between two numbers, unless there are more groups or a zero leads.
    (r"(?<=\d)[\u2007\u2009\u202f](?=\d{3}(?!\d))", ""),
    (
        r"(?<![\w.,+-])(?<!\d )[1-9]\d{,2}"
        r"(?:(?:\xa0\d{3}){1,5}|(?: \d{3}){2,5}| 0\d\d| \d00(?= (?:people|[a-z]{3,}s)\b))(?! ?\d)",
        lambda groups: re.sub(r"\s", "", groups[0]),
    ),
    (r"\.(?: ?\.){2,}", "..."),
    # Line wraps
    (rf"(?i)\b({COMPOUND_START}|\w{{1,20}}-\w{{1,20}})-[ \r]?\n(?=\w)", r"\1-"),
    (rf"(?<=[^\W\d]{{2}})-[ \r]?\n(?!(?:{COMPOUND_END})\b|\w{{1,20}}-\w)(?=[a-zß-ÿа-яё])", ""),
    (rf"(?<=\w-)[ \r]?\n(?!(?:and|or)\b)(?=\w)|(?<={UNSPACED})\n(?={UNSPACED})", ""),
]

# These lead into the next word, so their full stop never ends a sentence.
LEADING = (
    r"mr|mrs|ms|mx|messrs|mme|mlle|prof|rev|fr|hon|gov|sen|(?-i:Rep)|pres|gen|col|maj|capt|lt|sgt|cpl|adm|mt|vs|cf|"
    r"e\.g|i\.e|approx"
)
# These may close a sentence too. After the first kind, and after initials, a capital is more often a name's.
BEFORE_NAME = r"dr|st|ft|[^\W\d_](?:\.[^\W\d_])*"
CLOSING = (
    r"jr|sr|etc|inc|ltd|co|corp|bros|ave|blvd|rd|dept|univ|vols?|ch|pp|al|ph\.d|lbs?|oz|sq|tsp|tbsp|min|hrs?|[ap]\.m|"
    r"jan|feb|apr|jun|jul|aug|sept?|oct|nov|dec|mon|tues?|thu|thurs?|fri|(?-i:Mar|Wed|Sat|Sun)"
)
NO_VOWEL = "(?!hm|sh)[b-df-hj-np-tv-xz]{2,4}"
NUMBERING = "nos?|figs?|art|sec|ca|est|eq|ref|tel|ext|pt|para"  # ordinary words, unless a number follows
OPENER = (
    r"(?:An?|The|This|That|These|Those|There|Then|I|It|Its|He|She|We|You|They|His|Her|Our|My|Your|Their|And|But|So|Yet|"
    r"If|In|On|At|As|For|By|When|What|Who|Why|How|Where|After|Before|However|Now|Please|Whether|While|Although|Though|"
    r"Because|Since|Once|Some|Many|Most|All|Both|Each|Every\w*|No|Not|Nobody|Nothing|None|One|Other|Others|Such|Here|"
    r"Today|Later|Still|Also|Thus|Meanwhile|With|From|To|Of|Is|Are|Was|Did|Does|Can|Let|Despite|During|Only)\b(?!\.)"
)
NAME_GOES_ON = (
    rf"(?:[A-Z]{{2,}}|[A-Z][a-z]+day|{'|'.join(MONTHS)}|Eastern|Pacific|Central|Chief|President|Inc|Ltd|Day)\b"
)
SMALL = "[a-zß-ÿа-я]"
# Where a mark does not end a sentence. A line break stands for the space after it.
GOES_ON = (
    rf"(?:[!?…\"'”’»)\]*_]|\.\.)\n[\"'“‘(\[]*{SMALL}|\d!\n="  # "Why?" he asked.
    rf"|\b(?i:{LEADING})\.\n"
    r"|(?<![\w'’°/])(?<!\d )(?<!itamin )(?<![Pp]lan )(?<!\ban )(?<!ype )(?<!т\. (?=[дп]))"  # not 5 g., vitamin C.
    rf"(?i:{BEFORE_NAME})(?<![ap]\.m)\.\n(?![\"'“‘(]*{OPENER})"
    rf"|\b(?i:{CLOSING}|{BEFORE_NAME}|{NO_VOWEL}|(?<=\d )in)\.\n(?:[a-z\d(&$£€–-]|{NAME_GOES_ON})"
    rf"|\b(?:(?=[A-Z])(?i:{NUMBERING})|ca|est)\.\n\d"  # No. 5
    rf"|(?<!said )(?<!says )(?<!say )(?<!was )(?<!is )(?<!or )(?<!voted )\b(?:{NUMBERING})\.\n\d"  # room no. 5
    r"(?!\d* (?:[a-z]+(?:ple|[^aius]s)|of them|of us)\b)"  # but not: He said no. 5 people came.
)
OTHER_LEADING = (
    "nr|ca|bzw|vgl|ggf|evtl|inkl|zzgl|sog|geb|hr|abs|abb|bd|tel|dipl|ing|mio|mrd|sr|sra|srta|dra|ud|uds|vd|av|avda|pág|"
    "núm|ee|aprox|dña|lic|mm|mgr|ste|env|bd|sig|dott|dhr|mevr|blz|bijv|np|ul|tzw|tj|např|tzv|ул|им|стр|рис|см|проф|др|тел|"
    "кв|пр|напр|ок|гг|डॉ|श्री|प्रो|पं|ts|ths|tp|gs"
)
OTHER_GOES_ON = (
    rf"|(?<![\w'’])(?<!\d )(?i:{OTHER_LEADING})\.\n"
    rf"|[A-ZА-Я].*\b[^\W\d]{{1,5}}\.\n{SMALL}"  # a short word before a small letter, in text that has capitals
    r"|(?:\b(?i:art|vol|no|str|kap|cap|chap|min|max)|straße|str|Mio|Mrd)\.\n\d|\b(?:Mio|Mrd|av|apr)\.\n"
)
ORDINAL_DOT = dict.fromkeys(
    "bs cs da et fi fo hr hu is lv nb pl sk sl sr tr".split(), r"|\b\d\d?\.\n|[\dIVX]\.\n[a-zß-ž]"
)
ORDINAL_DOT["de"] = (  # nouns have capitals, so "am 3. Tag" differs from "Es waren 3. Dann" only by its article
    r"|\b(?i:[aiu]m|vom|zu[mr]|beim|ins|d(?:e[mnrs]|ie|as)|(?:[msd]?ein|ihr|unser|jed)e?[mnrs]?"
    r"|bis|und|ab|seit) \d{1,3}\.\n"
    r"|[\dIVX]\.\n(?:[a-zß-ÿ]|J[aä]n|Feb|März|Apr|Mai|Ju[nl]i|Aug|Sep|O[kc]t|Nov|Dez|Jahrh|Platz|Stock|Klasse|Auflage)"
)

# Latin marks need a space after them, unlike those of other scripts. Closing quotes go with the sentence.
FULL_STOPS = "。｡．।॥۔։።။។།᠃᙮꓿"
SENTENCE_END = re.compile(rf"[.!?…][\"'”’“»)\]*_]{{,9}} (?!»)|[{FULL_STOPS}！？؟፧](?<!\d．)[！？」』”）]{{,9}} ?")
SECTION_BREAK = re.compile(r"([*#=_~•·⁂—–-] ?){3,}|[⁂*#]")
# Lines that are not read: a code fence, the rule in a table, the address of a link.
UNREAD = re.compile(r"(```|~~~)\w*|(?=.*\|)[-|: ]+|\[[^\]]+\]: \S+( \".*\")?")
OPEN_COMMENT = re.compile(r"(?i)(?:^ *|(?<=>))<(?:!--|(?:script|style)\b(?!> [a-z]+ [a-z]+ ))(?:(?!-->|<[/!s]).)*$")
CLOSED_COMMENT = re.compile(r"(?i)-->|</script>|</style>")
FOOTNOTE = re.compile(r"(?<!\b[a-z])\[\^?\d+\]:?|^(> ?)+(?![ \d=])")  # or the mark of a quotation
LINE_MARKER = re.compile(
    r"(#{1,6} |\| ?(?=.*\|$))|[-*+•◦▪●‣] (?:\[[ x]\] )?|(?=\d{1,2}[.)] )"
)  # 1: heading or table row


# A clause that opens with a wh-word asks for more than yes or no, unless another clause asks after it.
WH_CLAUSE = (
    r"(?:^|[,;:—])\W{,3}(?:(?:and|but|so|then|to|in|on|at|of|for|from|by|with) )*"
    r"(?:what|where|whom?|whose|which|when|why|how)\b"
)
ASKING = r", (?:is|are|was|were|do|does|did|have|has|had|can|could|will|would|shall|should|may|won)(?:n?['’]t)? "


class Sentence(NamedTuple):
    text: str  # empty for a break alone
    ends: str  # the largest thing that ends with it: "clause", "sentence", "paragraph" or "section"


def tidy(text: str) -> str:
    """The text in Unicode's composed form, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def clean(text: str) -> str:
    """The text without markup, compatibility forms or broken words. Other line breaks stay."""
    for pattern, replacement in CLEANING:
        text = re.sub(pattern, replacement, text)
    return text


def _bounded(text: str) -> Iterator[Sentence]:
    start = 0
    while len(text) - start > MAX_SENTENCE_CHARACTERS:
        window = text[start : start + MAX_SENTENCE_CHARACTERS]
        part, *_ = re.findall(r"^.*(?:, |[，、])|^.*[^.] |^.*", window)  # not after "Mr."
        yield Sentence(part.strip(), "clause")
        start += len(part)
    yield Sentence(text[start:].strip(), "sentence")


def split_sentences(text: str, language: str | None = None) -> Iterator[Sentence]:
    """The sentences of one clean paragraph. The last may be unfinished, or empty."""
    goes_on = GOES_ON
    if language and not language.startswith("en"):
        goes_on += OTHER_GOES_ON + ORDINAL_DOT.get(language, "")
    text = tidy(text)
    start = 0
    for mark in SENTENCE_END.finditer(text):
        end = mark.end()
        before = text[max(end - CONTEXT, 0) : end].rstrip()
        after = text[end : end + CONTEXT]
        if after and not re.search(goes_on, f"{before}\n{after}"):
            yield from _bounded(text[start:end])
            start = end
    yield from _bounded(text[start:])


def rises(sentence: str, language: str | None) -> bool:
    """Whether this is an English question that is answered with yes or no, and so ends on a rising pitch."""
    is_question = str(language).startswith("en") and re.search(r"\?[!\"'”’)*_]*$", sentence)
    return bool(is_question) and not re.search(rf"(?i){WH_CLAUSE}(?!.*{ASKING})", sentence)


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    """Clean lines, without the comments, scripts and styles of HTML that span several."""
    is_hidden = False
    for chunk in chunks:
        for line in chunk.splitlines() or [""]:
            if is_hidden:
                _, *rest = CLOSED_COMMENT.split(line, maxsplit=1)
                is_hidden = not rest
                line = "".join(rest)
            line, n_opened = OPEN_COMMENT.subn("", line)
            is_hidden |= n_opened > 0
            yield from map(tidy, clean(line).split("\n"))


def sentences(lines: Iterable[str], language: str | None = None) -> Iterator[Sentence]:
    """The sentences of an article, each as soon as the next has begun.

    Wrapped lines are joined. A blank line, a heading, a list item or a table's row begins a paragraph, and a line such
    as `* * *` a section.
    """
    held = ""  # a sentence that the next line may continue
    stands_alone = False
    for line in _lines(lines):
        line = "" if UNREAD.fullmatch(line) else FOOTNOTE.sub("", line)
        is_break = SECTION_BREAK.fullmatch(line)
        marker = LINE_MARKER.match(line)
        after_heading = held.isupper() and re.search(r"\w{4}.*\w\n[A-Z][a-z ]", f"{held}\n{line}")
        if held and (is_break or marker or stands_alone or after_heading or not line):
            yield Sentence(held, "paragraph")
            held = ""
        if is_break:
            yield Sentence("", "section")
            continue
        stands_alone = bool(marker and marker[1])
        if marker:
            line = re.sub(r" ?\|", ",", re.sub(r" #{1,6}$| ?\|$", "", line[marker.end() :]))
        *whole, (held, _) = split_sentences(clean(f"{held}\n{line}"), language)
        yield from whole
    if held:
        yield Sentence(held, "paragraph")

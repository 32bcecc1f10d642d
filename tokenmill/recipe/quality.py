"""Parse the keys `quality` and `language`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, Literal

from tokenmill.errors import suggest
from tokenmill.recipe.amounts import parse_amount, parse_count, share_of


def _pairs(text: str) -> dict[str, str]:
    return dict(pair.split(":") for pair in text.split())


#: ISO 639-1, and 639-3 for a language that has no shorter code.
LANGUAGES = _pairs("""
    aa:afar ab:abkhazian af:afrikaans ak:akan am:amharic ar:arabic as:assamese ay:aymara az:azerbaijani ba:bashkir
    be:belarusian bg:bulgarian bh:bihari bi:bislama bn:bengali bo:tibetan br:breton bs:bosnian ca:catalan
    ceb:cebuano chr:cherokee co:corsican crs:seselwa cs:czech cy:welsh da:danish de:german dv:dhivehi dz:dzongkha
    el:greek en:english eo:esperanto es:spanish et:estonian eu:basque fa:persian fi:finnish fj:fijian fo:faroese
    fr:french fy:frisian ga:irish gd:gaelic gl:galician gn:guarani gu:gujarati gv:manx ha:hausa haw:hawaiian
    he:hebrew hi:hindi hmn:hmong hr:croatian ht:haitian hu:hungarian hy:armenian ia:interlingua id:indonesian
    ie:interlingue ig:igbo ik:inupiak is:icelandic it:italian iu:inuktitut ja:japanese jv:javanese ka:georgian
    kha:khasi kk:kazakh kl:greenlandic km:khmer kn:kannada ko:korean ks:kashmiri ku:kurdish ky:kyrgyz la:latin
    lb:luxembourgish lg:ganda lif:limbu ln:lingala lo:lao lt:lithuanian lv:latvian mfe:morisyen mg:malagasy mi:maori
    mk:macedonian ml:malayalam mn:mongolian mr:marathi ms:malay mt:maltese my:burmese na:nauru ne:nepali nl:dutch
    nn:nynorsk no:norwegian nr:ndebele nso:pedi ny:nyanja oc:occitan om:oromo or:oriya pa:punjabi pl:polish
    ps:pashto pt:portuguese qu:quechua rm:romansh rn:rundi ro:romanian ru:russian rw:kinyarwanda sa:sanskrit
    sco:scots sd:sindhi sg:sango si:sinhala sk:slovak sl:slovenian sm:samoan sn:shona so:somali sq:albanian
    sr:serbian ss:swati st:sesotho su:sundanese sv:swedish sw:swahili syr:syriac ta:tamil te:telugu tg:tajik th:thai
    ti:tigrinya tk:turkmen tl:tagalog tn:tswana to:tonga tr:turkish ts:tsonga tt:tatar ug:uyghur uk:ukrainian
    ur:urdu uz:uzbek ve:venda vi:vietnamese vo:volapuk war:waray wo:wolof xh:xhosa yi:yiddish yo:yoruba za:zhuang
    zh:chinese zu:zulu
""")
_SAME = {"nb": "no", "fil": "tl"}
#: Countries, withdrawn codes and longer codes that do not begin the language's English name.
_MISTAKEN = _pairs("""
    iw:he ji:yi jw:jv in:id mo:ro jp:ja cn:zh kr:ko cz:cs dk:da gr:el ua:uk se:sv vn:vi us:en gb:en deu:de fra:fr
    jpn:ja zho:zh cmn:zh nld:nl ell:el ces:cs ron:ro fas:fa slk:sk slv:sl srp:sr hrv:hr lav:lv isl:is msa:ms nob:no
    nno:nn arb:ar tur:tr ben:bn mal:ml mar:mr bul:bg swe:sv spa:es lat:la eus:eu cym:cy sqi:sq kat:ka hye:hy gle:ga
    glg:gl mlt:mt mkd:mk tgl:tl swh:sw farsi:fa mandarin:zh filipino:tl deutsch:de
""")


def parse_languages(value: Any) -> list[str]:
    """Read one code or several. YAML 1.1 reads Norwegian's `no` as False."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    words = [word for item in items for word in ("no" if item is False else str(item)).replace(",", " ").split()]
    return list(dict.fromkeys(map(_code, words)))


def _code(word: str) -> str:
    if (code := _SAME.get(word.lower(), word.lower())) in LANGUAGES:
        return code
    near = _nearest(re.split("[-_]", code)[0])
    advice = f'Did you mean "{near}" ({LANGUAGES[near].title()})?' if near else f"Choose from: {' '.join(LANGUAGES)}."
    raise ValueError(f'"{word}" is not the ISO 639-1 code of a language that can be detected. {advice}')


def _nearest(word: str) -> str | None:
    if known := word if word in LANGUAGES else _SAME.get(word) or _MISTAKEN.get(word):
        return known
    codes = {name: code for code, name in LANGUAGES.items()}
    begun = [name for name in codes if len(word) > 1 and name.startswith(word)]
    names = sorted(begun, key=len) or get_close_matches(word, codes, n=1, cutoff=0.7)
    return codes[names[0]] if names else word[:2] if len(word) == 3 and word[:2] in LANGUAGES else None


Overrides = dict[str, dict[str, float | None]]
Scale = Literal["count", "length", "share"]

STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
SHORT_LINE = 30
_OFF = ("off", "false", "no", "none", "null")
_ON = ("on", "true", "yes", "default")


@dataclass(frozen=True)
class Threshold:
    """A document fails when its signal is below a `min` limit, or above a `max` one. No two share a name."""

    rule_set: str
    name: str
    meaning: str  # what the signal measures
    bound: Literal["min", "max"]
    limit: float
    scale: Scale = "share"

    @property
    def signal(self) -> str:
        return self.name.partition("_")[2]


def _rule_set(rule_set: str, *rows: tuple[str, float, Scale, str]) -> dict[str, Threshold]:
    return {
        name: Threshold(rule_set, name, meaning, "min" if name.startswith("min") else "max", limit, scale)
        for name, limit, scale, meaning in rows
    }


_DEFAULTS = {
    "gopher": _rule_set(
        "gopher",
        ("min_words", 50, "count", "words"),
        ("max_words", 100_000, "count", "words"),
        ("min_word_length", 3, "length", "mean characters in a word"),
        ("max_word_length", 10, "length", "mean characters in a word"),
        ("max_hashes", 0.1, "share", "# signs for each word"),
        ("max_ellipses", 0.1, "share", "ellipses for each word"),
        ("max_bullet_lines", 0.9, "share", "share of lines that start with a bullet"),
        ("max_ellipsis_lines", 0.3, "share", "share of lines that end in an ellipsis"),
        ("min_alphabetic_words", 0.8, "share", "share of words and punctuation marks that hold a letter"),
        ("min_stop_words", 2, "count", f"different words among {', '.join(STOP_WORDS)}"),
    ),
    "repetition": _rule_set(
        "repetition",
        ("max_duplicate_paragraphs", 0.3, "share", "share of paragraphs that repeat an earlier one"),
        ("max_duplicate_paragraph_chars", 0.2, "share", "share of characters in repeated paragraphs"),
        ("max_duplicate_lines", 0.3, "share", "share of lines that repeat an earlier one"),
        ("max_duplicate_line_chars", 0.2, "share", "share of characters in repeated lines"),
        *(
            (f"max_top_{n}gram", limit, "share", f"share of characters in the commonest run of {n} words")
            for n, limit in ((2, 0.2), (3, 0.18), (4, 0.16))
        ),
        *(
            (f"max_duplicate_{n}grams", limit, "share", f"share of characters in repeated runs of {n} words")
            for n, limit in ((5, 0.15), (6, 0.14), (7, 0.13), (8, 0.12), (9, 0.11), (10, 0.1))
        ),
    ),
    "fineweb": _rule_set(
        "fineweb",
        ("min_punctuated_lines", 0.12, "share", "share of lines that end as a sentence does"),
        ("max_short_lines", 0.67, "share", f"share of lines of at most {SHORT_LINE} characters"),
        ("max_repeated_line_chars", 0.01, "share", "share of characters in repeated lines that are not blank"),
        ("max_line_breaks", 0.3, "share", "line breaks for each word"),
    ),
}
RULE_SETS = tuple(_DEFAULTS)


def parse_quality(value: Any) -> Overrides:
    """Read a name, a list, or a dict of rule sets. Each keeps the limits that were given; None turns one off."""
    if _word(value) in _OFF:
        return {}
    given: Overrides = {}
    for rule_set, limits in _named(value):
        if rule_set not in _DEFAULTS:
            raise ValueError(f'"{rule_set}" is not a rule set. {_placed(rule_set) or suggest(rule_set, RULE_SETS)}')
        if limits is None or _word(limits) not in _OFF:
            given[rule_set] = given.get(rule_set, {}) | _limits(rule_set, limits)
    quality = {rule_set: given[rule_set] for rule_set in RULE_SETS if rule_set in given}
    _check_ranges(thresholds(quality))
    return quality


def thresholds(quality: Mapping[str, Mapping[str, float | None]]) -> list[Threshold]:
    """Return the thresholds in force, in the order in which they are tried."""
    return [
        replace(default, limit=limit)
        for rule_set in RULE_SETS
        if rule_set in quality
        for name, default in _DEFAULTS[rule_set].items()
        if (limit := quality[rule_set].get(name, default.limit)) is not None
    ]


def _word(value: Any) -> str:
    return str(value).strip().lower() if value is None or isinstance(value, str | bool) else ""


def _named(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(str(name).strip().lower(), limits) for name, limits in value.items()]
    if isinstance(value, list | tuple):
        return [pair for item in value for pair in _named(item)]
    return [(name, None) for name in str(value).lower().replace(",", " ").split()]


def _placed(name: str) -> str:
    """Say where a threshold goes, if it is one."""
    for rule_set, defaults in _DEFAULTS.items():
        if name in defaults:
            return f"It is a threshold of {rule_set}: write {{{rule_set}: {{{name}: {defaults[name].limit}}}}}."
    return ""


def _limits(rule_set: str, given: Any) -> dict[str, float | None]:
    defaults = _DEFAULTS[rule_set]
    if given is None or _word(given) in _ON:
        return {}
    if not isinstance(given, Mapping):
        first = next(iter(defaults.values()))
        raise ValueError(f"{rule_set} should hold thresholds, as in {{{first.name}: {first.limit}}}, or {{}}.")
    limits = {}
    for name, value in _named(given):
        if name not in defaults:
            raise ValueError(f'{rule_set} has no threshold "{name}". {_placed(name) or suggest(name, defaults)}')
        try:
            limits[name] = None if _word(value) in _OFF else _limit(defaults[name], value)
        except ValueError as error:
            raise ValueError(f"{rule_set}.{name}: {error}") from None
    return limits


def _limit(default: Threshold, value: Any) -> float:
    text = str(value).strip()
    try:
        if default.scale == "count":
            number: float = parse_count(value)
        else:
            shared = default.scale == "share" and text.endswith("%")
            number = float(share_of(parse_amount(text)) if shared else text)
    except ValueError:
        number = math.nan
    highest = 1 if default.scale == "share" else len(STOP_WORDS) if default.signal == "stop_words" else math.inf
    if not (0 <= number <= highest and math.isfinite(number)):
        wanted = {"count": "a whole number", "length": "a number", "share": "a share"}[default.scale]
        span = f"from 0 to {highest}" if math.isfinite(highest) else "of 0 or more"
        example = f"{default.limit} or {default.limit:.0%}" if default.scale == "share" else default.limit
        raise ValueError(f'"{value}" is not {wanted} {span}. Write it like {example}, or off.')
    if not number and default.bound == "max" and default.scale != "share":
        raise ValueError("0 would drop every document. To have no limit, write off.")
    return number


def _check_ranges(in_force: list[Threshold]) -> None:
    lowest = {each.signal: each for each in in_force if each.bound == "min"}
    for high in in_force:
        if high.bound == "max" and (low := lowest.get(high.signal)) and low.limit > high.limit:
            raise ValueError(
                f"{low.name} ({low.limit:,}) is above {high.name} ({high.limit:,}), so no document could pass. "
                "Move one of them, or set it to off."
            )

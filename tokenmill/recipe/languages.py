"""The languages that a recipe may ask for: those that the classifier tells apart."""

import re
from difflib import get_close_matches
from typing import Any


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

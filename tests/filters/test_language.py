import base64
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenmill.filters.language import CODE_DTYPE, languages_of
from tokenmill.recipe.quality import LANGUAGES

pycld2 = pytest.importorskip("pycld2")

ENGLISH = "The children walked to school together every morning, although the road was long and often muddy. "
GERMAN = "Die Kinder gingen jeden Morgen zusammen zur Schule, obwohl der Weg lang und oft schlammig war. "


def detect(*texts):
    found = languages_of(pa.array([b"before", *(text.encode() for text in texts)], pa.large_binary())[1:])
    assert found.dtype == CODE_DTYPE
    return [code.decode() for code in found]


def test_languages_have_todays_codes():
    texts = [
        ("en", ENGLISH),
        ("de", GERMAN),
        ("no", "Barna gikk sammen til skolen hver morgen, selv om veien var lang og det ikke var noen buss å ta."),
        ("he", "הילדים הלכו יחד לבית הספר בכל בוקר, למרות שהדרך הייתה ארוכה."),
        ("zh", "孩子們每天早上一起走路去學校，雖然這條路很長，而且經常泥濘不堪。"),
        ("zh", "孩子们每天早上一起走路去学校，虽然这条路很长，而且经常泥泞不堪。"),
        ("ja", "子どもたちは毎朝いっしょに学校まで歩いていきました。" * 200),
    ]
    assert detect(*(text for _, text in texts)) == [code for code, _ in texts]


def test_every_code_of_a_recipe_can_be_detected():
    codes = {code for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}
    assert set(LANGUAGES) - codes == {"he", "jv"} and {"iw", "jw"} < codes


def test_what_is_no_language_is_unknown():
    assert detect("", "12345 678", base64.b64encode(random.Random(0).randbytes(30_000)).decode()) == ["", "", ""]
    assert detect() == []


def test_characters_that_the_classifier_refuses_do_no_harm():
    odd = [*range(0xA0), *range(0xFDCF, 0xFDF1), 0xFFFD, 0xFFFE, 0xFFFF, 0x1FFFE, 0x10FFFF]
    assert set(detect(*(GERMAN + chr(point) + GERMAN for point in odd))) == {"de"}


def test_the_larger_part_decides_wherever_it_stands():
    table = "12.5 | 13.75 | 14.0 | 1999 | 2000\n" * 300
    texts = [ENGLISH * 30 + GERMAN * 70, GERMAN * 70 + ENGLISH * 30, table + GERMAN * 9 + table, f"a <b {GERMAN}"]
    assert detect(*texts) == ["de"] * 4


def test_parliament_speeches_get_the_language_of_their_file(corpus):
    if not (corpus / "world.parquet").exists():
        pytest.skip("the corpus has no world.parquet")
    rows = [row for row in pq.read_table(corpus / "world.parquet")[::20].to_pylist() if "europarl" in row["id"]]
    found = detect(*(row["text"] for row in rows))
    assert sum(f".{code}#" in row["id"] for row, code in zip(rows, found, strict=True)) > 0.99 * len(rows) > 100


@pytest.mark.parametrize("fence", ["```python\n{}```", "{}"])
@pytest.mark.parametrize(
    ("code", "prose"),
    [
        ("zh", "下面的函数会读取文件，并统计每个单词出现的次数。"),
        ("ja", "この関数はファイルを読み込んで、単語の数を数えます。"),
    ],
)
def test_the_prose_round_code_decides(project, fence, code, prose):
    lines = "    # return the number of times that each word appears in the file\n    counts = read_all_words(path)\n"
    answer = f"{prose}\n{fence.format('def count_words(path):' + chr(10) + lines * 6)}\n{prose}"
    assert project.read("a.jsonl", [answer], language=code).texts() == [answer]

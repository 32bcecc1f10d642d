"""Choose, from a file's first rows, the keys that read it."""

import codecs
import re
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from tokenmill.chat.messages import is_blank
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.init.draft import some
from tokenmill.inputs.files import open_stream
from tokenmill.inputs.hub import STREAMED
from tokenmill.inputs.units import ARCHIVES, BUILD, InputFile
from tokenmill.sources.chats import USUAL_CHATS, conversation_columns, exchange_columns, text_columns
from tokenmill.sources.faults import blamed_on
from tokenmill.sources.formats.json_array import likely_field
from tokenmill.sources.read import head_of, rows_of
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import BESIDE_MESSAGES, LIKELY_TEXT, ColumnError, listed

#: Shorter cells, in a column of no telling name, are more likely labels than documents.
PROSE_CHARACTERS = 40
NAME_CHARACTERS = 80
FEW_ROWS = 5  # a file of settings has one, which may hold a sentence
_CONTEXTS = ("input", "context")
REPLIES_ONLY = "Only the replies are trained."
_PROMPTS = ("conversations", "prompt", "instruction", "question", "query", "input", "context", "messages")
_CHOSEN = re.compile(r"(\w+_)?(chosen|accepted|preferred)(_(response|answer|text|completion|output|messages))?")
_RIVAL = re.compile(r"(\w+_)?rejected(_\w+)?|(response|answer|completion|output|conversation)_?[ab0-2jk]")
_VERDICTS = ("label", "kto_tag", "is_good", "is_correct", "correct", "desirable")
_IDS = ("input_ids", "token_ids")
_REPOSITORY = re.compile(r"(\w+\.)?(max_stars_)?(repo|repository)(_?(name|id|url|path))?")
_PAGE = re.compile(
    r"\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)*+<(!doctype html|html|head|body)\b", re.IGNORECASE | re.DOTALL
)
EXTRACTED = "Each page's main text is extracted. extract: precise is better and slower, and none keeps the HTML."
_LETTER = re.compile(r"[^\W\d]")

Head = Mapping[str, list[Any]]


@dataclass(frozen=True)
class GuessedKeys:
    keys: dict[str, Any] = field(default_factory=dict)
    comment: str = ""  # the other choices
    characters: int = 0  # in the first rows of the chosen columns
    sure: bool = True  # the columns' names or shapes tell
    is_prose: bool = True
    fault: str = ""  # why the file cannot be a source


def _others(kind: str, names: list[str]) -> str:
    return f"Other columns with {kind}: {some(names, 8)}." if names else ""


def _listed_characters(cells: list[Any]) -> int:
    return sum(len(item) for cell in cells if isinstance(cell, list) for item in cell if isinstance(item, str))


def _wanted_only(head: Head) -> tuple[dict[str, Any], str]:
    """Return a `where` that leaves out the rows which a column marks as bad examples, and a comment on it."""
    for name, cells in head.items():
        values = {str(cell).lower() for cell in cells if not is_blank(cell)}
        is_verdict = name.strip().lower() in _VERDICTS
        for good, bad in (("true", "false"), ("1", "0")):
            if is_verdict and values and values <= {good, bad}:
                comment = f" Rows whose {name} is {bad} seem to be bad examples, and are left out."
                return {"where": f"{name} == {good}"}, comment
    return {}, ""


def _of_turns(asked: list[str], reply: str, head: Head, own: Mapping[str, str]) -> dict[str, Any]:
    """Return the keys for columns of text. They are joined as they are only where they were cut from one text."""
    seams = [
        f"{left or ''}"[-1:] + f"{right or ''}"[:1] for left, right in zip(head[asked[-1]], head[reply], strict=True)
    ]
    beside = {key: own[key] for key in ("system", "history") if key in own}
    is_cut = reply.strip().lower() == "completion" or all(seam != seam.strip() for seam in seams)
    if is_cut and not beside and not asked[1:]:
        return {"prompt": asked[0], "completion": reply}
    return {"user": asked if asked[1:] else asked[0], "assistant": reply} | beside


def _of_replies(head: Head, sizes: Mapping[str, int], file: InputFile) -> GuessedKeys | None:
    """Recognise conversations, preference pairs, and prompts with their replies."""
    own = {name.strip().lower(): name for name in reversed(list(head))}
    chats = conversation_columns(head)
    own |= {name.strip().lower(): name for name in chats}
    usable = {key: name for key, name in own.items() if name in chats or name in sizes}
    prompt = next((usable[key] for key in _PROMPTS if key in usable), None)
    rivals = [name for key, name in usable.items() if _RIVAL.fullmatch(key)]
    has_text = not usable.keys().isdisjoint(LIKELY_TEXT)
    sides = [name for key, name in usable.items() if _CHOSEN.fullmatch(key) and (rivals or key == "chosen")]
    chosen = sides[0] if sides and (not has_text or usable.keys() >= {"chosen", "rejected"}) else None
    numbers = [name for name, cells in head.items() if all(type(cell) in (int, float) for cell in cells)]
    pair = (prompt or "", chosen) if chosen else exchange_columns([*usable.values(), *numbers])
    whole = [name for name in chats if name.lower() in USUAL_CHATS]
    is_contested = rivals[1:] or any("rejected" in name.lower() for name in rivals)
    if is_contested and not (chosen or whole or has_text):
        fix = "Write the recipe by hand, with where and assistant or messages for the replies that you want."
        return GuessedKeys(fault=f"{file.name} has rival replies in {some(rivals)}, and none is called chosen. {fix}")
    keys: dict[str, Any]
    if chosen and not prompt:
        keys = {"messages" if chosen in chats else "text": chosen}
    elif chosen and prompt and (chosen in chats or prompt in chats):
        keys = {"messages": [prompt, chosen]}
    elif pair and not whole and (pair[0] in chats or pair[1] in chats):
        keys = {"messages": list(pair), "train_on": "completion"}
    elif chats and not chosen:
        keys = {"messages": chats[0]}
    elif pair and pair[0] and (chosen or not has_text):
        contexts = [usable[key] for key in _CONTEXTS if usable.get(key) not in (None, *pair)]
        contexts += [own[key] for key in _CONTEXTS[:1] if own.get(key) not in (None, *pair, *contexts)]
        keys = _of_turns([pair[0], *contexts], pair[1], head, own)
    else:
        return None
    named = [name for value in keys.values() for name in (value if isinstance(value, list) else [value])]
    read = {
        *named,
        *(own[key] for key in BESIDE_MESSAGES if key in own and "prompt" not in keys and "text" not in keys),
    }
    left = [name for name in usable.values() if name not in read and name.partition(".")[0] not in read]
    where, comment = _wanted_only(head)
    trained = f"{REPLIES_ONLY} " * ("text" not in keys)
    return GuessedKeys(keys | where, f"{trained}{_others('text, left out', left[::-1])}{comment}".strip())


def _of_head(head: Head, file: InputFile) -> GuessedKeys:
    guess, own = _of_texts(head, file), {name.strip().lower(): name for name in head}
    ids = next((own[name] for name in _IDS if name in own), None)
    if ids and not guess.sure:
        return GuessedKeys({"ids": ids}, "These ids are taken as they are. Set tokenizer to the one that made them.")
    keys, comments = dict(guess.keys), [guess.comment]
    cells = [cell for cell in head.get(keys.get("text", ""), []) if isinstance(cell, str)]
    if 2 * sum(bool(_PAGE.match(cell)) for cell in cells) > len(cells):
        keys["extract"] = "fast"
        comments.append(EXTRACTED)
    if keys and (group := next((name for key, name in own.items() if _REPOSITORY.fullmatch(key)), None)):
        keys["split_by"] = group
        comments.append(f"Rows with the same {group} stay in one split.")
    return replace(guess, keys=keys, comment=" ".join(comments).strip())


def _of_texts(head: Head, file: InputFile) -> GuessedKeys:
    sizes = text_columns(head)
    if guess := _of_replies(head, sizes, file):
        return guess
    own = {name.strip().lower(): name for name in reversed(sizes)}
    with_words = [name for name in sizes if _LETTER.search("".join(map(str, head[name])))]  # a CSV's numbers are text
    by_size = sorted(with_words, key=lambda name: -sizes[name])
    if likely := next((own[name] for name in LIKELY_TEXT if name in own), None):
        return GuessedKeys(
            {"text": likely}, _others("longer text", [name for name in by_size if sizes[name] > sizes[likely]])
        )
    if not by_size:
        return GuessedKeys(sure=False, fault=f"{file.name} has no column of text. Its columns: {listed(head)}.")
    longest, *others = by_size
    if len(longest) > NAME_CHARACTERS and file.format in ("csv", "tsv"):
        fix = "Put a line above it that names the columns, such as label,text."
        return GuessedKeys(sure=False, fault=f"{file.name} seems to have no header: its first line holds text. {fix}")
    comment = f"A guess: {longest} is the longest. {_others('text', others)} text may list several." if others else ""
    is_prose = sizes[longest] >= PROSE_CHARACTERS * max(len(head[longest]), FEW_ROWS)
    if lists := [name for name, cells in head.items() if _listed_characters(cells) > sizes[longest]]:
        comment += f" Check this: there is more text in {some(lists)}, as lists. To train on one, save it joined."
    return GuessedKeys({"text": longest}, comment.strip(), sizes[longest], sure=False, is_prose=is_prose)


def _why_no_rows(file: InputFile, reading: Reading) -> str:
    with blamed_on(file, reading), closing(rows_of(file, 0, None, reading)) as batches:
        why = next((each for rows in islice(batches, 1) for each in rows.bad.values()), None)
    return f"{file.name} has no rows that can be read. Of its first: {why}." if why else f"{file.name} has no rows."


def _of_rows(file: InputFile, reading: Reading) -> GuessedKeys:
    head = head_of(file, reading)
    if not head:  # the members of an archive may be plain text
        return GuessedKeys() if file.format in ARCHIVES else GuessedKeys(sure=False, fault=_why_no_rows(file, reading))
    guess = _of_head(head, file)
    if file.format != "json" or reading.field or guess.sure or max(map(len, head.values())) > 1:
        return guess
    under = _under_a_key(file, reading)
    return under if under and (under.sure or under.characters > guess.characters) else guess


def _under_a_key(file: InputFile, reading: Reading) -> GuessedKeys | None:
    if file.format != "json" or not (key := likely_field(file, reading)):
        return None
    guess = _of_rows(file, replace(reading, field=key))
    return None if guess.fault else replace(guess, keys={"field": key} | guess.keys)


def _start_of(file: InputFile) -> bytes:
    with blamed_on(file, Reading()), open_stream(file, []) as stream:
        return stream.read(2)


def guess_of(file: InputFile) -> GuessedKeys:
    """Guess which keys a file needs. An encoding is set only where the file itself says it, with a byte-order mark."""
    if file.format in ("warc", "tokens", BUILD):
        return GuessedKeys(comment=EXTRACTED if file.format == "warc" and ".wet" not in file.name.lower() else "")
    reading = Reading()
    if file.format not in ("parquet", "arrow", STREAMED, *ARCHIVES):
        with suppress(TokenmillError):  # the reader has better words
            reading = Reading(encoding="utf-16") if _start_of(file) in (codecs.BOM_LE, codecs.BOM_BE) else reading
    try:
        guess = GuessedKeys() if file.format == "text" else _of_rows(file, reading)
    except ColumnError as error:
        guess = _under_a_key(file, reading) or GuessedKeys(sure=False, fault=str(error))
    except TokenmillError as error:
        if file.format != "json" or isinstance(error, TransientError):
            raise
        guess = GuessedKeys(sure=False, fault=str(error))  # settings often have comments
    return guess if reading == Reading() else replace(guess, keys={"encoding": reading.encoding} | guess.keys)

"""`map`: the user's own function on each text, or on each message of a conversation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.concurrency import check_stop
from tokenmill.errors import TokenmillError
from tokenmill.plan.code import UserCode
from tokenmill.plan.uses import Uses
from tokenmill.sources.bad_rows import describe_places
from tokenmill.sources.documents import Documents
from tokenmill.sources.rows import MAX_DOCUMENT_BYTES, TOO_LARGE
from tokenmill.sources.units import Unit
from tokenmill.tokenizer.utf8 import binary_array


class _Failure(Exception):
    """Says what the function did."""


@dataclass(frozen=True)
class UserFunction:
    code: UserCode

    def _checked(self, function: Callable[[str], Any]) -> Callable[[str], str | None]:
        def call(text: str) -> str | None:
            try:
                result = function(text)
            except (Exception, SystemExit) as error:
                raise _Failure(f"raised {self.code.explain(error)}") from None
            if not isinstance(result, str | None):
                raise _Failure(
                    f"returned a value of type {type(result).__name__}. Return text, or None to drop the document"
                )
            return result

        return call

    def __call__(self, documents: Documents, unit: Unit) -> Documents:
        function, modules = self.code.load()
        with modules.recording():
            return self._mapped(self._checked(function), documents, unit)

    def _mapped(self, function: Callable[[str], str | None], documents: Documents, unit: Unit) -> Documents:
        texts, conversations = documents.texts.to_pylist(), list(documents.conversations)
        dropped: dict[int, str] = {}
        bad: dict[int, str] = {}
        for index, text in enumerate(texts):
            check_stop()
            try:
                if not conversations:
                    result = function(text.decode())
                elif changed := conversations[index].with_texts(function):
                    conversations[index], result = changed, changed.text()
                else:
                    result = None
                encoded = (result or "").encode()
            except (_Failure, UnicodeEncodeError) as error:
                what = error if isinstance(error, _Failure) else "returned half a surrogate pair, which is not text"
                place = unit.file(int(documents.files[index]), documents.members), int(documents.places[index])
                raise TokenmillError(f"{describe_places([place])[0]}: map: {self.code} {what}.") from None
            if len(encoded) > MAX_DOCUMENT_BYTES:
                bad[index] = f"after map, {TOO_LARGE}"
            elif encoded:
                texts[index] = encoded
            else:  # it keeps its text, to be shown as an example
                dropped[index] = "map"
        return replace(documents, texts=binary_array(texts), conversations=conversations).without(dropped, bad)


def used_by(transforms: Iterable[object]) -> Uses:
    """Return what the user's functions among these have used so far, in this process."""
    functions = [each for each in transforms if isinstance(each, UserFunction)]
    return {use: state for function in functions for use, state in function.code.used().items()}

"""Which transforms a source has, in their order, and a unit read through them."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Protocol

from tokenmill.parts.columns.identity import text_hashes
from tokenmill.parts.transforms.function import UserFunction
from tokenmill.parts.transforms.redaction import Redaction
from tokenmill.parts.transforms.rendering import Rendering
from tokenmill.plan.plan import Plan
from tokenmill.sources.documents import Documents
from tokenmill.sources.read import read_unit
from tokenmill.sources.rows import Reading
from tokenmill.sources.units import Unit


class Transform(Protocol):
    """A frozen dataclass, sent to workers. Its name and fields are in the key of the parts: see `cache_key`."""

    def __call__(self, documents: Documents, unit: Unit) -> Documents: ...


def transforms_for(plan: Plan, source: str, render: bool = True) -> tuple[Transform, ...]:
    """`redact` follows `map`, so that it sees what a function has added."""
    given = plan.recipe.sources[source]
    transforms: list[Transform] = [UserFunction(plan.code[source])] if given.map else []
    if given.redact:
        transforms.append(Redaction(tuple(given.redact)))
    if given.masked and render:
        transforms.append(Rendering(plan.template if given.messages else None, plan.tokenizer, given.train_on))
    return tuple(transforms)


def apply(transforms: Sequence[Transform], documents: Documents, unit: Unit) -> Documents:
    if transforms:
        documents = replace(documents, origins=text_hashes(documents.texts)["high"])
    for transform in transforms:
        documents = transform(documents, unit) if len(documents) else documents
    return documents


def transformed(unit: Unit, reading: Reading, transforms: Sequence[Transform]) -> Generator[Documents, None, None]:
    with closing(read_unit(unit, reading)) as batches:
        yield from (apply(transforms, batch, unit) for batch in batches)

"""Read files as a source would, without building."""

from dataclasses import replace

from tokenmill.inputs.listing import list_paths
from tokenmill.inputs.units import cut_units
from tokenmill.recipe.model import Source
from tokenmill.sources.documents import Documents
from tokenmill.sources.read import read_unit
from tokenmill.sources.reading import Reading


def documents(project, name, data=None, score=None, **keys):
    if data is not None:
        project.write(name, data)
    given = Source.model_validate({"path": name, **keys})
    reading = replace(Reading.of(given), score=score)
    units = cut_units(list_paths(given.path, given, str(project.folder), []).files, given.encoding)
    return Documents.joined([batch for unit in units for batch in read_unit(unit, reading)] or [Documents.none()])


def texts(project, name, data=None, **keys):
    found = documents(project, name, data, **keys)
    assert not found.tally.bad_rows
    return [text.decode() for text in found.texts.to_pylist()]

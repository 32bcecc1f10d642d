"""The steps of a build. Each takes values and returns one, and may be called again after a passing fault."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

from tokenmill.audit.report.html import DRAWN_SIGNALS, Sample, render_report
from tokenmill.audit.terminal import marked
from tokenmill.concurrency import LISTENER, setting, tell
from tokenmill.errors import TokenmillError, raise_together
from tokenmill.filters.decontaminate import read_evaluations
from tokenmill.format.manifest import CHAT_TEMPLATE
from tokenmill.mixing.history import History, read_history
from tokenmill.mixing.layout import Layout
from tokenmill.mixing.ledger import JUST_DROPPED
from tokenmill.mixing.select import choose
from tokenmill.mixing.supply import Shortfall, SourceParts, first_demand
from tokenmill.packing.pack import PackedSplit, carry_split, pack_split
from tokenmill.packing.publish import finish_swap, swap_in, tidy
from tokenmill.packing.record import cached_tokens, excerpts, make_manifest
from tokenmill.parts.cache import DamagedPart, PartCache
from tokenmill.parts.prune import clear_leftovers
from tokenmill.plan.plan import Plan
from tokenmill.plan.replacing import what_it_replaces
from tokenmill.plan.warnings import BuildWarning, plan_warnings, refuse_if_strict, stops_among, unaccepted
from tokenmill.run.reading import after_damage, after_disagreement, read_source
from tokenmill.run.resources import Resources
from tokenmill.run.status import Progress, Result
from tokenmill.run.warnings import of_delivery, of_rows
from tokenmill.sources.documents import EXAMPLE_CHARACTERS
from tokenmill.storage.writer import staged
from tokenmill.tokenizer.config import FILE as TOKENIZER_FILE
from tokenmill.tokenizer.reference import decode_few

SAMPLES = 48
#: Marking loads a decoder twice for each, so only a source's first conversation is marked, and no long one.
MARKED_TOKENS = 1 << 17


def _marked(plan: Plan, layout: Layout, part: int, start: int, length: int) -> str | None:
    with suppress(DamagedPart):  # pruned since it was packed
        if length <= MARKED_TOKENS and len(ids := cached_tokens(plan, layout, part, start, start + length)) == length:
            bits = PartCache(plan.cache).mask(layout.parts[part].receipt)[start // 8 : (start + length) // 8 + 1]
            mask = np.unpackbits(bits, bitorder="little")[start % 8 :][:length].astype(bool)
            return marked(ids, mask, partial(decode_few, plan.tokenizer))
    return None


def take_samples(plan: Plan, layout: Layout) -> list[Sample]:
    stages = reversed(layout.splits["train"])
    firsts = {name: chosen[0] for stage in stages for name, chosen in stage.chosen.items() if chosen}
    each = min(max(SAMPLES // len(firsts), 1), 3)
    counts = {name: 1 if plan.recipe.sources[name].masked else each for name in layout.ledgers if name in firsts}
    tables = (layout.spill.get(firsts[name].documents, 0, count) for name, count in counts.items())
    documents = list(islice((row for table in tables for row in table), SAMPLES))
    samples = []
    for document, found in zip(documents, excerpts(plan, layout, documents), strict=True):
        text = _marked(plan, layout, *document.item()[:3]) if plan.recipe.sources[found["source"]].masked else None
        address = found["source"], found["file"], found["row"], found["byte"]
        samples.append(Sample(*address, text or found["text"], marked=bool(text)))
    return samples + _near_thresholds(plan, layout)


def _near_thresholds(plan: Plan, layout: Layout) -> list[Sample]:
    """Return the document on each side of each threshold that drops any."""
    nearest = [
        (key, side, each)
        for ledger in islice((each for each in layout.ledgers.values() if each.losses.records), DRAWN_SIGNALS)
        for (key, side), each in ledger.losses.nearest.items()
        if (key, JUST_DROPPED) in ledger.losses.nearest
    ]
    texts = excerpts(plan, layout, [each.document for _, _, each in nearest], EXAMPLE_CHARACTERS)
    return [
        Sample(found["source"], found["file"], found["row"], found["byte"], found["text"], near=(key, side, each.value))
        for (key, side, each), found in zip(nearest, texts, strict=True)
    ]


#: Selecting and packing this many tokens needs the memory more than a later build needs a warm encoder.
LARGE_BUILD_TOKENS = 32 << 20


def plan(planner: Callable[[], Plan]) -> Plan:
    """Pin the inputs, unless the command has. Clear up after earlier runs, and read the evaluation sets."""
    planned = planner()
    clear_leftovers(planned.cache, write_nothing=bool(planned.current))
    if planned.current:
        tidy(planned.output)
        return planned
    if not planned.options.strict and (finished := finish_swap(planned.output, planned.fingerprint)):
        return replace(planned, current=finished, resumed=True)
    for file in (file for tools in planned.tools.values() for file in tools.side_files) if planned.options.dask else ():
        file.share()
    if not planned.evaluations:
        return planned
    sets = zip(planned.recipe.decontaminate, planned.evaluations, strict=True)
    listed = [(given, inputs.units, inputs.revision) for given, inputs in sets]
    return replace(planned, evaluation_sets=read_evaluations(listed, planned.loaded.pinned))


def recall(plan: Plan) -> History:
    """Read what the earlier builds of `after` and `splits_from` hold out, and what their runs have served."""
    return read_history(plan)


def _told(parts: SourceParts) -> SourceParts:
    surviving = sum(part.trainable for part in parts.parts)
    tokens = min(surviving, parts.demand.tokens or surviving)
    tell(Progress(parts.source, tokens, tokens, False, True, len(parts.tokenized), parts.cached))
    return parts


def tokenize(
    resources: Resources, plan: Plan, source: str, history: History | None, shortfall: Shortfall | None
) -> SourceParts:
    """Tokenize enough of a source for its budget, or for what a later step found it short of."""
    wanted = shortfall.sources[source] if shortfall else SourceParts(source, first_demand(plan, source, history))
    for key in shortfall.damaged & {part.receipt.key for part in wanted.all_parts} if shortfall else ():
        PartCache(plan.cache).forget(key)
    return _told(read_source(plan, resources, wanted, measured=False))


def measure(resources: Resources, plan: Plan, parts: SourceParts) -> SourceParts:
    """Give cached parts the columns that fresh ones got with their tokens, and read on if those drop too much."""
    complete = all(part.measured for part in parts.all_parts)
    return _told(parts if complete else read_source(plan, resources, parts, measured=True))


def _row_warnings(plan: Plan, layout: Layout) -> list[BuildWarning]:
    found = (of_rows(name, plan.recipe.sources[name], each.note_records()) for name, each in layout.ledgers.items())
    return unaccepted(plan, chain.from_iterable(found))


def select(
    resources: Resources, plan: Plan, history: History | None, sources: Mapping[str, SourceParts]
) -> Layout | Shortfall:
    if sum(part.receipt.tokens for source in sources.values() for part in source.parts) > LARGE_BUILD_TOKENS:
        resources.release_encoders()
    try:
        layout = after_disagreement(sources) or choose(plan, sources, history, resources.lookups)
    except DamagedPart as damage:
        return after_damage(plan, sources, damage)
    if isinstance(layout, Layout):
        raise_together(stops_among(plan, _row_warnings(plan, layout)), plan.loaded.label)
    return layout


def pack(resources: Resources, plan: Plan, layout: Layout, split: str) -> PackedSplit | Shortfall:
    """Write one split's files into the staging folder."""
    goal, listener, written = sum(each.delivered[split] for each in layout.ledgers.values()), LISTENER.get(), [0]

    def advance(tokens: int, done: bool = False) -> None:
        written[0] += tokens
        if listener and split == "train":
            listener(Progress(None, goal if done else min(written[0], goal), goal, done=done))

    try:
        with setting(LISTENER, advance):
            packed = pack_split(plan, layout, split, resources.staging(), *resources.for_shards())
    except DamagedPart as damage:
        return after_damage(plan, layout.sources, damage)
    advance(0, done=True)
    return packed


def carry(resources: Resources, plan: Plan, split: str) -> PackedSplit:
    """Copy a split of the build that `splits_from` names into the staging folder."""
    assert plan.splits_from
    return carry_split(plan.splits_from, split, resources.staging())


def publish(resources: Resources, plan: Plan, layout: Layout, packed: Mapping[str, PackedSplit]) -> Result:
    """Write the manifest and the report, and put the build in its place."""
    described = make_manifest(plan, layout, packed)
    if (pinned := plan.loaded.pinned) and described["id"] != pinned["id"]:
        raise TokenmillError(
            f"the pinned inputs now give the build {described['id']}, not {pinned['id']}, so nothing was published. "
            f"Use tokenmill {pinned['tokenmill']}, which made it."
        )
    disagreed = any(source.disagreed for source in layout.sources.values())
    warnings = unaccepted(plan, of_delivery(plan, described, disagreed)) + _row_warnings(plan, layout)
    warnings += plan_warnings(plan)
    described["warnings"] = pinned["warnings"] if pinned else list(map(str, warnings))
    refuse_if_strict(plan, described["warnings"])
    files = {name: file for split in packed.values() for name, file in split.files.items()}
    report = render_report(described, take_samples(plan, layout)).encode(errors="backslashreplace")
    beside = {TOKENIZER_FILE: plan.tokenizer.data, "report.html": report}
    beside |= {CHAT_TEMPLATE: plan.template.text.encode()} if plan.template else {}
    files |= {name: staged(resources.staging() / name, [data]) for name, data in beside.items()}
    manifest = described | {"files": {name: file for name, (_, file) in files.items()}}
    replaced = what_it_replaces(plan, manifest)
    folder = swap_in(plan.output, {name: at for name, (at, _) in files.items()}, manifest)
    sources = layout.sources.values()
    tokenized, cached = sum(len(each.tokenized) for each in sources), sum(each.cached for each in sources)
    return Result(manifest, str(folder), tokenized, cached, False, replaced, tuple(warnings))

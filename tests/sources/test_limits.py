"""Inputs at and past the limits, each in a process with a cap on its memory and its processor time."""

import resource

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.project import finish

MEMORY_BYTES = 1500 << 20
CPU_SECONDS = 90


def capped(project, recipe, ok):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))

    # The cap counts what allocators reserve, so they are told to reserve only what they use.
    environment = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "2"}
    arguments = "build", recipe, "--direct", "--workers", "2", "--no-accelerator"
    return finish(project.start(*arguments, environment=environment, preexec_fn=cap), ok).stderr


def bomb(head, unit):
    """A few hundred kB that unpack to 4 GB."""
    return b"".join(
        [
            pa.compress(head, "zstd", asbytes=True),
            pa.compress(unit * ((16 << 20) // len(unit)), "zstd", asbytes=True) * 256,
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head"),
    [("a.jsonl", b'{"text": "'), ("a.json", b'[{"text": "'), ("a.csv", b"text\n"), ("a.txt", b"a")],
)
def test_a_small_file_that_unpacks_to_one_huge_document_is_refused(project, name, head):
    recipe = project.recipe({"a": project.write(name + ".zst", bomb(head, b"a"))})
    message = capped(project, recipe, ok=False)
    assert name in message
    assert "limit of 64 MiB" in message


@pytest.mark.slow
def test_a_small_file_that_unpacks_to_endless_rows_stops_at_the_budget(project):
    project.write("a.jsonl.zst", bomb(b"\n", b'{"text": "%s"}\n' % (b"word " * 200)))
    capped(project, project.recipe({"a": {"path": "a.jsonl.zst", "tokens": "1M"}}), ok=True)


def test_a_dictionary_that_stands_for_4_gb_in_one_row_group(project):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 40_000, pa.int32()), ["word " * 20_000])
    pq.write_table(pa.table({"text": column}), project.folder / "a.parquet", store_schema=False)
    capped(project, project.recipe({"a": {"path": "a.parquet", "tokens": "1M"}}), ok=True)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)), "200,000 values"),
        ("a: &a {b: *a}", "32 levels"),
        ("a: " + "[" * 100_000, "32 levels"),
        ("#" * (5 << 20), "4 MiB"),
    ],
    ids=["aliases", "loop", "nesting", "size"],
)
def test_a_recipe_past_a_limit_is_refused(project, text, limit):
    assert limit in capped(project, project.write("recipe.yaml", text), ok=False)

import numpy as np
import pytest

from tests.support.project import sentences


@pytest.fixture
def sources(project):
    sizes = {"a": (1, 6), "b": (10, 30), "c": (3, 12)}
    return {name: project.write(f"{name}.jsonl", sentences(9000, words=words)) for name, words in sizes.items()}


@pytest.mark.parametrize(
    ("lines", "keys"),
    [
        ({"a": (90, 30), "b": (10, 70)}, {}),
        ({"a": (100, 0), "b": (0, 100)}, {"shuffle": True}),
        ({"a": (5, 60), "b": (75, 20), "c": (20, 20)}, {"shuffle": True, "shard_tokens": "30k"}),
    ],
)
def test_each_tenth_of_a_stage_is_within_two_points_of_its_line(project, sources, lines, keys):
    mix = {name: f"{first}% -> {last}%" if first != last else f"{first}%" for name, (first, last) in lines.items()}
    built = project.build(sources, stages=[{"tokens": "300k", "mix": mix}], **keys)
    owners = np.repeat([each["source"] for each in built.origins()], np.diff(built.offsets()))
    for name, (first, last) in lines.items():
        shares = [100 * np.mean(tenth == name) for tenth in np.array_split(owners, 10)]
        assert shares == pytest.approx(first + (last - first) * (np.arange(10) + 0.5) / 10, abs=2)
    assert built.manifest["splits"]["train"]["spans"][0]["ramp"]["a"] == [each / 100 for each in lines["a"]]


@pytest.mark.parametrize(
    ("mix", "expected"),
    [
        ({"a": "90% -> 30%", "b": "10%"}, "40% at its end"),
        ({"a": "90% -> 30%", "b": 100}, "both shares and counts"),
        ({"a": "9k -> 3k"}, "->"),
    ],
)
def test_a_ramp_that_does_not_add_up_is_refused(project, mix, expected):
    sources = {name: project.write("a.jsonl", ["one"]) for name in "ab"}
    assert expected in project.error(project.build, sources, stages=[{"tokens": "10k", "mix": mix}])

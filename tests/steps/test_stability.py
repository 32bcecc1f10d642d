"""The same recipe must give the same bytes in every release. These ids were recorded from format version 1."""

import pytest

CASES = {
    "plain": ({}, "2bb4dc43d11129e3a424ec8b58e43dec"),
    "filtered": ({"dedup": "exact", "packing": {"best_fit": 64}, "seed": 7}, "a3175c47c30643c70ae5baeb46ba9403"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_recipe_keeps_its_id(project, case):
    keys, recorded = CASES[case]
    for number in range(3):
        project.write(
            f"web/{number}.jsonl", [f"web {number} {row % 150} " + "x" * (row * 7 % 90) for row in range(200)]
        )
    sources = {
        "web": "web",
        "code": {"path": project.write("code.jsonl", [f"c{n * n}" for n in range(99)]), "max_epochs": 3},
    }
    stages = [{"mix": {"web": "15k", "code": 600}}, {"tokens": "1k", "mix": {"web": "70%", "code": "30%"}}]
    assert project.build(sources, stages=stages, shuffle=True, validation="5%", test=500, **keys).id == recorded

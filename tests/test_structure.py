"""Rules of the package's shape that import-linter cannot state."""

import ast
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import numpy

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (ROOT / "tokenmill").rglob("*.py")
}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_files_import_each_other_in_a_circle():
    def module(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {name: {module(each) for each in imported(tree)} & MODULES.keys() for name, tree in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES) > 100


def test_one_module_starts_threads():
    starters = {"threading", "threading.Thread", "threading.Timer", "concurrent.futures.ThreadPoolExecutor"}
    users = {name for name, tree in MODULES.items() if starters & set(imported(tree))}
    assert users == {"tokenmill.concurrency"}


def test_no_two_classes_share_a_name():
    names = Counter(node.name for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_loader_runs_with_numpy_alone(tmp_path):
    for package in (ROOT / "tokenmill", *Path(numpy.__file__).parents[1].glob("numpy*")):
        (tmp_path / package.name).symlink_to(package)
    script = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
from tokenmill.loader import Loader, TokenStore, write_tokens
build = {str(ROOT / "tests/released/build")!r}
write_tokens("ids.bin", TokenStore(build)[0])
raw = Loader("ids.bin", batch_size=1, seq_len=4, dtype="uint16")
print(Loader(build, batch_size=2, seq_len=16).get_batch()[0].shape, len(raw) > 0)
"""
    done = subprocess.run([sys.executable, "-I", "-S", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(2, 16) True\n", "")

"""Every page's recipes, commands, code and links are checked, so that none can rot."""

import ast
import inspect
import re
import shlex

import pytest
import typer
import yaml

import tokenmill
from tests.docs.pages import FENCED, PAGES, ROOT, anchors, blocks
from tokenmill.cli.main import app
from tokenmill.loader import Loader
from tokenmill.recipe import model
from tokenmill.recipe.load import load_recipe

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(command, path=()):
    if hasattr(command, "commands"):
        return {
            key: found
            for name, each in command.commands.items()
            for key, found in commands(each, (*path, name)).items()
        }
    return {path: command}


COMMANDS = commands(typer.main.get_command(app))


def parse(line):
    """As the command would, up to running it."""
    words = shlex.split(line, comments=True)[1:]
    (path,) = (path for path in COMMANDS if tuple(words[: len(path)]) == path)
    COMMANDS[path].make_context(path[-1], words[len(path) :])


def whole_recipe(fragment):
    if not fragment.keys() & (model.Recipe.model_fields.keys() - {"accept"}):
        chat = {"messages": "messages"} if "train_on" in fragment else {}
        fragment = {"sources": {"a": ({} if "hub" in fragment else {"path": "a"}) | chat | fragment}}
        fragment["packing"] = "concatenate"
    listed = fragment["stages"] if isinstance(fragment.get("stages"), list) else []
    mixed = [name for stage in listed for name in stage["mix"]] or ["a"]
    return {"tokenizer": "bytes", "sources": {name: {"path": name} for name in mixed}} | fragment


@each_page
def test_its_recipes_load(page, tmp_path):
    for _, text in blocks(page, "yaml"):
        (tmp_path / "r.yaml").write_text(yaml.safe_dump(whole_recipe(yaml.load(text, yaml.BaseLoader))))
        assert load_recipe(tmp_path / "r.yaml").problems == [], text


@each_page
def test_its_commands_parse_and_its_code_calls_what_exists(page):
    assert [text for kind, text in blocks(page, "") if re.search(r"(?m)^tokenmill ", text)] == []
    for _, text in blocks(page, "sh"):
        for line in re.findall(r"(?m)^ *(tokenmill [^|>]*?)(?: [|>] .*)?$", text.replace("\\\n", " ")):
            parse(line)
        for script in re.findall(r"(?:examples|benchmarks|deployments)/[\w/]+\.(?:py|sh|yaml)", text):
            assert (ROOT / script).exists()
    called = {"Loader": Loader, "tokenmill.build": tokenmill.build, "tokenmill.trace": tokenmill.trace}
    for _, text in blocks(page, "python"):
        for call in ast.walk(ast.parse(text)):
            if isinstance(call, ast.Call) and (function := called.get(ast.unparse(call.func))):
                inspect.signature(function).bind_partial(**{each.arg: None for each in call.keywords if each.arg})


@each_page
def test_its_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_every_commands_help_has_an_example_that_parses(path):
    command = COMMANDS[path]
    examples = re.findall(rf"tokenmill {' '.join(path)}\b.*", f"{command.help}\n{command.epilog or ''}")
    assert examples
    for example in examples:
        parse(example)


def test_the_reference_has_every_key_and_no_other():
    def keys(section):
        cells = re.findall(r"(?m)^\| (`.*?) \|", section)
        return sorted(key for cell in cells for key in re.findall(r"`(\w+)`", cell))

    sections = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/keys.md").read_text()))
    kinds = [each for each in vars(model).values() if isinstance(each, type) and issubclass(each, model._Keys)]
    own = [sorted(each.model_fields.keys() - each.__base__.model_fields.keys()) for each in kinds if each.model_fields]
    assert sorted(map(keys, sections.values())) == sorted(own)

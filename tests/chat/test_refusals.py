"""Templates that are refused before any row is read."""

import pytest

from tests.chat.templates import CHATML, PROMPT, turns


def refusal(project, template):
    tokenizer = {"path": "bytes", "chat_template": template and project.write("chat.jinja", template)}
    source = {"path": project.write("chat.jsonl", [{"messages": turns("a", "b")}]), "messages": "messages"}
    message = project.error(project.build, {"chat": source}, tokenizer=tokenizer)
    assert not list(project.folder.glob("cache/parts/*/*"))
    return message


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("{% for a in range(999) %}" * 4 + "{% endfor %}" * 4, "never end"),
        ("{% for a in range(999) %}" * 3 + "{% for b in range(999) if b < 0 %}" + "{% endfor %}" * 4, "never end"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "never end"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "calls itself"),
        ("{{ 'a' * 10 ** 12 }}", "far more text"),
        ("{{ 'a'.ljust(10 ** 12) }}", "far more text"),
        ("{{ 'a' | center(10 ** 12) }}", "far more text"),
        ("{{ '%999999999999s' % 'a' }}", "far more text"),
        ("{{ '{:999999999999}'.format('a') }}", "far more text"),
        ("{% set n = namespace(s='a') %}{% for i in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "far more"),
        ("{% set n = namespace(s=[1]) %}{% for i in range(60) %}{% set n.s = [n.s, n.s] %}{% endfor %}", "far more"),
        ("{{ 9 ** (9 ** 9) }}", "huge number"),
        ("{{ ''.__class__.__mro__ }}", "Python's internals"),
        ("{{ cycler | attr('_' ~ '_init__') }}", "Python's internals"),
        ("{{ messages.append(1) }}", "sandbox forbids"),
        ("{% include 'recipe.yaml' %}", "fails"),
        ("{% if %}", "not valid Jinja, on line 1"),
    ],
)
def test_a_template_that_runs_away_or_breaks_out(project, code, said):
    message = refusal(project, code + CHATML)
    assert said in message and "chat.jinja" in message


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (CHATML.replace(PROMPT, PROMPT.replace("assistant", "model")), "prompts for a reply with"),
        (CHATML.replace(PROMPT, ""), "no generation prompt"),
        ("{% for m in messages %}{{ m.content }} {% endfor %}", "no end-of-turn token"),
    ],
)
def test_a_template_whose_replies_cannot_be_told_says_how_to_mark_it(project, template, said):
    message = refusal(project, template)
    assert said in message and "{% generation %}" in message


def test_a_template_that_ignores_the_messages(project):
    assert "does not write what the user says" in refusal(project, "Hello.")


def test_a_tokenizer_with_no_template(project):
    assert "chat_template: chat.jinja" in refusal(project, None)


def test_the_date_is_fixed(chat):
    assert chat("{{ strftime_now('%F') }}" + CHATML, [turns("a", "b")]).shown[0].startswith("2025-01-01<")

"""Text, conversations and prompts whose masks can be told from their tokens."""

from tests.support.project import sentences

#: With the `bytes` tokenizer. Prompts are upper case and replies lower case, so a token alone tells its mask.
TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}:{{ m.content }}{{ '.' if m.role == 'assistant' else ';' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
TOKENIZER = {"path": "bytes", "chat_template": "plain.jinja"}


def words(count, seed):
    return [text.partition(" ")[2].replace(" ", "-") for text in sentences(count, seed, words=(2, 15))]


def write_sources(project):
    project.write("plain.jinja", TEMPLATE)
    turns = [
        [{"role": "user", "content": asked.upper().replace("-", "_")}, {"role": "assistant", "content": answer}]
        for asked, answer in zip(words(400, 1), words(400, 2), strict=True)
    ]
    rows = [{"messages": turns[n] + turns[n - 1] * (n % 2)} for n in range(400)]
    pairs = [{"q": each[0]["content"] + "?", "a": each[1]["content"]} for each in turns[:100]]
    return {
        "text": project.write("text.jsonl", words(900, 3)),
        "chat": {"path": project.write("chat.jsonl", rows + rows[:50]), "messages": "messages", "max_epochs": 2},
        "qa": {"path": project.write("qa.jsonl", pairs), "prompt": "q", "completion": "a"},
    }

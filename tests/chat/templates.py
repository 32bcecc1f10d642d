"""Templates in the manners of the model families, each with the text that it should give. ⟦ and ⟧ enclose a reply."""

PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" + PROMPT
TRIMMING = CHATML.replace("m.content", "m.content | trim")
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>\n{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
) + PROMPT
NEXT_ROLE_CLOSES = (
    "{% for m in messages %}{{ '<repo_name>' if m.role == 'user' else '<file_sep>' }}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<file_sep>{% endif %}"
)
DROPS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
) + PROMPT
TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | map(attribute='function.name') | join }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
) + PROMPT
ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('Roles must take turns.') }}{% endif %}{% endfor %}"
) + CHATML


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def chatml(messages, change=str, after="<|im_end|>⟧\n"):
    return "".join(
        f"<|im_start|>assistant\n⟦{change(each['content'])}{after}"
        if each["role"] == "assistant"
        else f"<|im_start|>{each['role']}\n{change(each['content'])}<|im_end|>\n"
        for each in messages
    )

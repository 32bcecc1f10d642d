# Text and then chat, as one curriculum. docs/chat.md walks through it.
#   python examples/chat/make_chats.py
#   tokenmill build examples/chat/recipe.yaml
#   python examples/train.py examples/chat/out --checkpoint chat.safetensors
tokenizer: {path: HuggingFaceTB/SmolLM2-135M-Instruct, eos: "<|endoftext|>"}
output: out
packing: concatenate
validation: {stories: 1k, chat: 1k}
sources:
  stories: {path: raw/stories.jsonl}
  chat:    {path: raw/chats.jsonl, messages: messages}
stages:
  - {name: text, mix: {stories: 4k}}
  - {name: chat, tokens: 8k, mix: {stories: 20%, chat: 80%}}

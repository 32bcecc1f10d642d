tokenizer: bytes
output: out/first
validation: {library: 10k, help: 10k}
sources:
  library: {path: demo/data/library.jsonl, max_length: 2000}
  help:    {path: demo/data/help.jsonl, max_length: 2000}
stages:
  - {name: main, tokens: 300k, mix: {library: 90%, help: 10%}}

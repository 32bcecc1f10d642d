tokenizer: bytes
output: out/next
after: {build: out/first, state: first.safetensors}     # it brings the validation set too
sources:
  library: {path: demo/data/library.jsonl, max_length: 2000}
  help:    {path: demo/data/help.jsonl, max_length: 2000}
  web:     {path: web, where: url contains article}
stages:
  - {name: rest, tokens: 200k, mix: {library: 55%, help: 15%, web: 30%}}

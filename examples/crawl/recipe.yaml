# From a raw crawl to clean tokens. docs/cleaning.md walks through it.
#   python examples/crawl/make_crawl.py
#   tokenmill build examples/crawl/recipe.yaml
tokenizer: openai-community/gpt2
output: out
validation: 5%
dedup: near

sources:
  web:
    path: raw/*.warc.gz
    block_domains: blocked.txt
    map: clean.py:fix
    redact: [email, ip]
    language: en
    quality:
      gopher: {min_words: 50}
      repetition: {}
      fineweb: {}
    score: {function: rate.py:variety}
    keep: top 80%

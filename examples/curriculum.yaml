# 1.58B tokens in ascending quality.
# Try it first with: tokenmill build examples/curriculum.yaml --smoke
tokenizer: openai-community/gpt2
# For a 16,384-entry tokenizer of your own, beside this file:
# tokenizer: {path: tokenizer.json, eos: "<|eos|>"}
output: out/curriculum
stages: in_order              # the sources follow one another as listed
validation: 2M                # shared among the sources in proportion to their tokens

sources:
  web:
    hub: epfml/FineWeb-HQ
    tokens: 710M
  code:
    hub: bigcode/python-stack-v1-functions-filtered
    text: content
    tokens: 160M
    max_epochs: 2             # it may hold fewer than 160M tokens
  math:
    hub: HuggingFaceTB/finemath
    config: finemath-4plus
    tokens: 235M
  textbooks:
    hub: HuggingFaceTB/cosmopedia
    config: [stanford, wikihow]
    tokens: 395M
  wikipedia:
    hub: wikimedia/wikipedia
    config: 20231101.en
    tokens: 80M

# All of TinyStories for a small GPT-2, split 80/10/10 by a seeded hash of each story.
tokenizer: openai-community/gpt2
output: out/tinystories
seed: 1337
validation: 10%
test: 10%

sources:
  stories:
    hub: roneneldan/TinyStories
    max_length: 1023          # with its EOS, a story fits a context of 1,024

# About 15% of the stories are repeats. To keep each once:
# dedup: exact

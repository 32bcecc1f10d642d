# The recipe that compose.yaml deploys. Its inputs, cache and output are all on the S3 service.
tokenizer: openai-community/gpt2
cache: s3://tokenmill/cache
output: s3://tokenmill/builds/{date}
shard_tokens: 100M
sources:
  documents:
    path: s3://tokenmill/inputs

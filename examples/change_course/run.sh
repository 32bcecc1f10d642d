#!/usr/bin/env bash
# Train, stop, change the mix, add a source and go on, with one validation set throughout.
#   bash examples/change_course/run.sh [FOLDER]      # needs pip install '.[clean,torch]'
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:-change-course}" && cd "${1:-change-course}"
cp "$here"/*.yaml .
rm -f first.safetensors next.safetensors

tokenmill demo demo --tokenizer bytes       # for its text: Python's library and help topics
tokenmill build first.yaml
python "$here/../train.py" out/first --checkpoint first.safetensors --steps 60

python "$here/../crawl/make_crawl.py" web   # a new source arrives
tokenmill build next.yaml
cmp out/first/val.bin out/next/val.bin
python "$here/../train.py" out/next --init-from first.safetensors --checkpoint next.safetensors --steps 60

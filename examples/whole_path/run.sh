#!/usr/bin/env bash
# From raw files to a trained model: init, cleaning, a tokenizer, text and then chat, and a change of course.
#   bash examples/whole_path/run.sh [FOLDER]      # needs pip install '.[clean,torch]'
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir "${1:-whole-path}" && cd "${1:-whole-path}"
train() { python "$here/../train.py" "$@" --learning-rate 1e-3; }

python "$here/../crawl/make_crawl.py" web
python "$here/../chat/make_chats.py" .
tokenmill init web chats.jsonl

# What you would now write into recipe.yaml
edits=(
    --set 'sources.web.quality=[gopher, repetition, fineweb]'
    --set 'sources.web.language=en'
    --set 'sources.web.redact=[email, ip]'
    --set 'dedup=near'
    --set 'packing=concatenate'
    --set 'tokenizer=tok'
)
tokenmill train-tokenizer recipe.yaml "${edits[@]}" --vocab-size 512 --to tok --special '<|im_start|>' --special '<|im_end|>'
cp "$here/chatml.jinja" tok/chat_template.jinja

tokenmill build recipe.yaml "${edits[@]}" --output out/first \
    --set 'stages=[{name: text, mix: {web: 20k}}, {name: chat, tokens: 40k, mix: {web: 50%, chats: 50%}}]'
train out/first --checkpoint first.safetensors --steps 120

# The run has stopped in its second stage. Go on with more chat and a new source, and repeat nothing.
tokenmill build recipe.yaml "${edits[@]}" --output out/next --set 'sources.stories={path: stories.jsonl}' \
    --set 'after={build: out/first, state: first.safetensors}' --set validation=null \
    --set 'stages=[{name: rest, tokens: 40k, mix: {web: 20%, stories: 10%, chats: 70%}}]'
tokenmill verify out/next
train out/next --init-from first.safetensors --checkpoint next.safetensors --steps 120 --sample 30

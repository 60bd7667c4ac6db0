#!/bin/sh
# Trains the built-in model from nothing, and puts it in mlx_dgemma/weights/demo_model.
# Usage: sh examples/sudoku/rebuild_demo.sh WORK_FOLDER. After an interruption, the same command goes on.
set -eu
work=${1:?Give a folder to work in.}
here=$(dirname "$0")

[ -f "$work/data/test.jsonl" ] || python "$here/make_data.py" "$work/data" --size 6
mkdir -p "$work/model"
mlx-dgemma finetune --model "$here/tiny" --from-scratch --data "$work/data" --output "$work/model" --resume \
    --iters 4000 --batch-size 16 --grad-accumulation-steps 1 --no-grad-checkpoint \
    --optimizer muon --learning-rate 5e-3 --warmup-steps 30 --mask-prompt \
    --steps-per-report 50 --steps-per-eval 500 --val-examples 200 --save-every 250

mkdir -p "$here/../../mlx_dgemma/weights/demo_model"
for name in model.safetensors config.json generation_config.json tokenizer.json chat_template.jinja; do
    cp "$work/model/$name" "$here/../../mlx_dgemma/weights/demo_model/$name"
done

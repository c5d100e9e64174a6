# Used only when no data is given. Paths are those of `vlm-hf sample-data`.
data:
  - {name: scenes, path: llava_train.json, weight: 0.8}
  - {name: text, path: oasst.jsonl, weight: 0.2}
val_fraction: 0.15
max_tiles: 1
learning_rate: 5e-4
logging_steps: 1
max_new_tokens: 16

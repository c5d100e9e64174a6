# Used only when no data is given. Paths are those of `vlm-hf sample-data`.
data:
  - {name: scenes, path: captions_train.json}
eval_data:
  - {name: scenes, path: captions_val.json}
max_tiles: 1
num_train_epochs: 2
learning_rate: 5e-4
logging_steps: 1
max_new_tokens: 32

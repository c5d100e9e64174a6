# Used only when no data is given. Paths are those of `vlm-hf sample-data`.
data:
  - {name: phrases, path: refer/refs(unc).p}
max_tiles: 1
num_train_epochs: 3
learning_rate: 5e-4
logging_steps: 2
max_new_tokens: 8
output_dir: outputs/segment

# Used only when no data is given. Paths are those of `vlm-hf sample-data --sample detect`.
model: ibm-granite/granite-docling-258M  # which has learned to write where things are, as SmolVLM has not
data:
  - {name: scenes, path: instances_train.json, task: detect}
eval_data:
  - {name: scenes, path: instances_val.json, task: detect}
max_tiles: 1
tune: [projector, lora]
learning_rate: 6e-4
adam_beta2: 0.95
lr_scheduler_type: linear
per_device_train_batch_size: 2
per_device_eval_batch_size: 20
num_train_epochs: 5
logging_steps: 20
max_new_tokens: 128
output_dir: outputs/detect

# Used only when no data is given. Paths are those of `vlm-hf sample-data`.
data:
  - {name: captions, path: captions_train.json, weight: 0.05}
  - {name: regions, path: regions_train.json, weight: 0.45}
  - {name: phrases, path: refer/refs(unc).p, weight: 0.3}
  - {name: grounded, path: gcg_train.json, weight: 0.2}
eval_data:
  - {name: regions, path: regions_val.json}
  - {name: phrases, path: refer/refs(unc).p, split: val}
  - {name: grounded, path: gcg_val.json}
max_tiles: 1
draws_per_epoch: 600
per_device_train_batch_size: 6
per_device_eval_batch_size: 12
learning_rate: 5e-4
adam_beta2: 0.95
lr_scheduler_type: linear
logging_steps: 2
max_new_tokens: 32
output_dir: outputs/hybrid

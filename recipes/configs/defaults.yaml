# Where every recipe differs from the defaults of TrainingArguments.
num_train_epochs: 1
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_steps: 0.03
eval_on_start: true
logging_steps: 10
logging_first_step: true
logging_nan_inf_filter: false
save_total_limit: 2
disable_tqdm: false
ddp_find_unused_parameters: false
hub_private_repo: true

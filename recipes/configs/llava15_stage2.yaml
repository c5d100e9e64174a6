# LLaVA-1.5-7B, stage 2, with its published settings. The batch of 128 is for eight GPUs.
# deepspeed recipes/instruct.py recipes/configs/llava15_stage2.yaml
model: outputs/llava15_stage1
chat_template: vicuna
pad_images: true
data: data/llava_v1_5_mix665k.json
image_root: data
val_fraction: 0
max_length: 2048
examples_per_image: 1
tune: [projector, language]
learning_rate: 2e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
num_train_epochs: 1
per_device_train_batch_size: 16
gradient_checkpointing: true
deepspeed: zero3
output_dir: outputs/llava15_stage2

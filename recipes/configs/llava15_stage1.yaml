# LLaVA-1.5-7B, stage 1, with its published settings. The batch of 256 is for eight GPUs.
# deepspeed recipes/instruct.py recipes/configs/llava15_stage1.yaml
vision_model: openai/clip-vit-large-patch14-336
text_model: lmsys/vicuna-7b-v1.5
data: data/LLaVA-Pretrain/blip_laion_cc_sbu_558k.json
image_root: data/LLaVA-Pretrain/images
caption_template: "<image>"  # the image and then its caption, with no question
val_fraction: 0
max_length: 2048
tune: [projector]
learning_rate: 1e-3
lr_scheduler_type: cosine
warmup_steps: 0.03
num_train_epochs: 1
per_device_train_batch_size: 32
gradient_checkpointing: true
deepspeed: zero2
output_dir: outputs/llava15_stage1

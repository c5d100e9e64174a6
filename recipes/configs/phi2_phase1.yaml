# Phase 1: align a new projector between CLIP and Phi-2 on COCO's captions. The pickles name their images by URL.
# deepspeed recipes/caption.py recipes/configs/phi2_phase1.yaml
vision_model: openai/clip-vit-base-patch32
text_model: microsoft/phi-2
data: data/coco_train.pkl
eval_data: data/coco_val.pkl
max_eval_examples: 5000
tune: [projector]
learning_rate: 1e-3
per_device_train_batch_size: 40
output_dir: outputs/phi2_phase1

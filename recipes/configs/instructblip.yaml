# Tune InstructBLIP's Q-Former, with the tower and the T5 frozen.
# deepspeed recipes/instruct.py recipes/configs/instructblip.yaml
model: Salesforce/instructblip-flan-t5-xl
data: data/llava_instruct_150k.json
image_root: data/coco/train2017
split_turns: true  # T5 learns one answer an example
max_length: 512
max_eval_examples: 500
tune: [projector]
learning_rate: 1e-5
weight_decay: 0.05
output_dir: outputs/instructblip

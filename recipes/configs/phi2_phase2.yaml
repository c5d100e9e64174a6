# Phase 2: tune phase 1's model on LLaVA-Instruct-150K and OpenAssistant.
# deepspeed recipes/instruct.py recipes/configs/phi2_phase2.yaml
model: outputs/phi2_phase1
data:
  - name: llava
    path: data/llava_instruct_150k.json
    image_root: http://images.cocodataset.org/train2017/
    weight: 0.85
  - name: oasst
    path: OpenAssistant/oasst1
    weight: 0.15
max_eval_examples: 500
tune: [projector, lora]
lora_r: 64
learning_rate: 2e-4
projector_learning_rate: 2e-5
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
output_dir: outputs/phi2_phase2

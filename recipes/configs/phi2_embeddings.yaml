# Phi-2 on LLaVA-Instruct from precomputed embeddings: no images and no tower.
# python recipes/instruct.py recipes/configs/phi2_embeddings.yaml
text_model: microsoft/phi-2
image_embeddings: data/clip_embeddings.pth
chat_template: question_answer
data: data/llava_instruct_150k.json
split_turns: true  # one question and answer an example
max_length: 512
max_eval_examples: 500
tune: [projector, lora]
learning_rate: 2e-4
projector_learning_rate: 1e-3
output_dir: outputs/phi2_embeddings

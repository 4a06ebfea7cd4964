# navgpt-lite train quickstart
#
# A few minutes with a frozen encoder, on synthetic aerial scenes that it generates in runs/quickstart/data.
output: runs/quickstart
data:
  path: synthetic
model:
  encoder: facebook/dinov2-small
  encoder_layers: [4, 9]
  tile_overlap: 0.125
  lm: HuggingFaceTB/SmolLM2-135M-Instruct
  lm_layers: 2
  four_bit: false
  head: pointer
  lora_rank: 32
train:
  epochs: 3
  max_minutes: 3
  batch_size: 8
  learning_rate: 1.5e-3

# navgpt-lite train recipes/cpu.yaml data.path=DIR
#
# Real roads on a laptop: small frozen models and the pointer head.
output: runs/cpu
model:
  encoder: facebook/dinov2-small
  encoder_layers: [4, 9]
  lm: HuggingFaceTB/SmolLM2-135M-Instruct
  lm_layers: 2
  four_bit: false
  head: pointer
  lora_rank: 32
train:
  epochs: 5
  max_minutes: 20
  batch_size: 8
  learning_rate: 1.5e-3

# navgpt-lite train recipes/quick.yaml data.path=DIR
#
# A first look at real roads in three minutes: cpu.yaml, with fewer layers and no augmentation.
output: runs/quick
model:
  encoder: facebook/dinov2-small
  encoder_layers: [3, 6]
  encoder_lora_rank: 16
  tile_overlap: 0.125
  lm: HuggingFaceTB/SmolLM2-135M-Instruct
  lm_layers: 1
  four_bit: false
  head: pointer
  lora_rank: 32
train:
  epochs: 2
  min_steps: 600
  max_minutes: 2.7
  batch_size: 4
  favour_roads: true
  learning_rate: 2e-3
  warmup_steps: 20

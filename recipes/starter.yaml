# python tools/make_starter.py SCENES MASKS CHIPS ROADS
#
# The model that ships as `starter`: `cpu`, trained for longer, on two kinds of imagery at once.
output: runs/starter
model:
  encoder: facebook/dinov2-small
  encoder_layers: [4, 8]
  encoder_lora_rank: 32
  tile_overlap: 0.25
  lm: HuggingFaceTB/SmolLM2-135M-Instruct
  lm_layers: 2
  four_bit: false
  head: pointer
  lora_rank: 32
train:
  max_steps: 5000
  batch_size: 8
  favour_roads: true
  augment: true
  learning_rate: 1e-3

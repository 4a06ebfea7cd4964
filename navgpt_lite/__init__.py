"""Fine-tune a multimodal LLM to read aerial tiles and answer with their roads."""

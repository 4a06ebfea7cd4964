"""The language model, driven by embeddings."""

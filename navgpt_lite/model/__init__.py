"""The whole model, its device, and the files of its base models."""

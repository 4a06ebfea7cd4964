"""What `predict` adds to mapping: many images, workers, resuming, and streaming to files."""

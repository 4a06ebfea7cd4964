"""Imagery and road files in, datasets and road files out. Imports no torch."""

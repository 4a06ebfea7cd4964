"""Saving, loading, merging and publishing a trained model."""

"""From a recipe and a dataset to an adapter."""

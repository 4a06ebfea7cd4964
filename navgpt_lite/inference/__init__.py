"""Using a trained model: mapping scenes, evaluating and conversing."""

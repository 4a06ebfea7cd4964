"""Questions and answers about an image."""

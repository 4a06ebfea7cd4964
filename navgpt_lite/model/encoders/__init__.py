"""Image encoders: pixels in, a grid of features out."""

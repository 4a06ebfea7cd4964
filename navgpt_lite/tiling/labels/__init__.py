"""Giving each image its labels, in its own pixels, and the ground that they cover."""

"""Scores of a proposed network against the truth, in planar metres."""

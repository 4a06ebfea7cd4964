"""Scoring a model on a dataset, and one road file against another."""

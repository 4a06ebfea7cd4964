"""The pointer head, which draws roads with a pen."""

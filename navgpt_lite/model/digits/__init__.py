"""The paper's head, which writes coordinates as text."""

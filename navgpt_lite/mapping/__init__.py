"""From imagery of any size to one road network."""

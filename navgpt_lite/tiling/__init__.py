"""From scenes, services or captions to the tiles and splits of a dataset."""

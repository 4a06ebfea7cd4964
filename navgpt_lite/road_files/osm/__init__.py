"""OpenStreetMap files: read with their ids, and written for review in JOSM."""

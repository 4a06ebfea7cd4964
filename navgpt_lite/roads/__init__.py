"""Road geometry, captions, stitching, metrics and drawing. Imports neither torch nor GDAL."""

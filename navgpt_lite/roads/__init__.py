"""Roads and what is done with them, in plain coordinates. Imports neither torch nor GDAL."""

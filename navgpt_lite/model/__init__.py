"""The frozen encoder and language model, the two heads, and their files. Imports no GDAL."""

"""Reading and writing a built dataset. Imports no GDAL."""

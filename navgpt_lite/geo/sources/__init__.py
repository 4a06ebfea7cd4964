"""Where pixels come from: files, URLs, arrays, tile folders and services."""

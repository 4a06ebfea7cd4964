"""The recipes that ship with the package, as `navgpt_lite.recipes`."""

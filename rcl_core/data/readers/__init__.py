"""Readers that list the images of a directory, a table, a JSON file or an array file."""

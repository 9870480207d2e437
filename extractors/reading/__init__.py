"""Folders, label tables, containers and decoding. Nothing here imports torch."""

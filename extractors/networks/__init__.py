"""Backbones, their weights, and the regions that are pooled from their maps."""

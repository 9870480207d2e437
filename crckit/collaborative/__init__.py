"""Collaborative representation: code a query over all training samples, then score each class."""

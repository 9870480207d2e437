"""Hierarchical graph attention over image regions (Wharton, Behera and Bera, 2021)."""

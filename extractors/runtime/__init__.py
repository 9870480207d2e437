"""Devices, memory, seeds, atomic files and progress."""

"""Meshes, placing state and checkpoints."""

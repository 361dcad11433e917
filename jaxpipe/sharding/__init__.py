"""Layouts for every value, and the collectives between them."""

"""Micro-batches, cutting, differentiating, buffers and the tick loop."""

"""The program that every pass reads and writes."""

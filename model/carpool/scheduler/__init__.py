"""Decides what runs in each pass, and in which KV blocks. Nothing here imports torch."""

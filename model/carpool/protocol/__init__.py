"""Bytes to requests and replies, one file per dialect. Nothing here imports torch."""

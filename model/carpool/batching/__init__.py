"""Who runs when, and in which memory. Nothing here imports torch."""

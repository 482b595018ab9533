"""One input as a dialect hands it to an engine. Nothing here imports torch."""

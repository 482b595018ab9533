"""What a scheduler asks of a runner, as plain data that can cross to another process."""

"""The local port, and the two things that can stand behind it."""

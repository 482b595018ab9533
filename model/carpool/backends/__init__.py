"""Which back end generates text, and the adapter for the one that is not Carpool's own."""

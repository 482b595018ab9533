"""`carpool plan`: which instances a model fits on, from its config alone."""

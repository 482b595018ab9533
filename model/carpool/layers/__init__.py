"""Linear layers in each precision, and the choice among them."""

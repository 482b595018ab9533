"""`carpool tune`: measures settings on sample inputs, and recommends some."""

"""The request formats, one to a file. `routing.py` chooses among them."""

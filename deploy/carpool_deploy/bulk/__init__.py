"""`carpool run`: a whole data set in, one record out for each input, resumably."""

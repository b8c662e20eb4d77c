"""Run the examples' own code, and put the calls that it makes on a tape."""

"""Make an example's unmarked torch calls, writes and autograd act as they would in a loop."""

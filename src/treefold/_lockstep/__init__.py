"""Step through a function's statements once for all examples, and part them where they branch.

Nothing here has an effect. Statements with tensors run as traces, and the others on stand-ins that
allow only what is known to be harmless. So a batch can be given up at any point, for the tape.
"""

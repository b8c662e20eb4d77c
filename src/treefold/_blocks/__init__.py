"""TensorFlow Fold's blocks: typed combinators that are compiled to record into the engine."""

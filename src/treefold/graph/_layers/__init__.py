"""Layers and recurrent cells, with TensorFlow's variable names and layouts."""

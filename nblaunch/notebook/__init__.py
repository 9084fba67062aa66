"""The IPython front door: magics and completion."""

"""The metric definitions, and the recorder that updates them."""

"""A model's forward pass as a graph: tracing it, recognising its layers, and fusing them."""

"""Images and videos: reading, resizing and drawing. Nothing here imports JAX."""

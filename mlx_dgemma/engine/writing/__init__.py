"""A reply as it grows, and its two writers: one for canvases, and one for causal tokens."""

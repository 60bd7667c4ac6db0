"""Experts that are read from disk when the router asks for them. docs/streaming.md has the method."""

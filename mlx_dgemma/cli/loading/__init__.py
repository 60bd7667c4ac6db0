"""How a command gets its model: from a running server, from one that it starts, or by loading it."""

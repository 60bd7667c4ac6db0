"""A sharded model behind one terminal or port: rank 0 says what comes and goes, and every rank does it."""

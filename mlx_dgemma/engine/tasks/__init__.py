"""A task for each kind of request: its state in the scheduler, and the steps that it asks for."""

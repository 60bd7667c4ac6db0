"""What several commands use: flags, saved defaults, inputs, and how errors reach the user."""

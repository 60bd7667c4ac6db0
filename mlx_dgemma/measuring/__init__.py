"""What `bench`, `compare` and `tune` run. They rest on `reference`, which is transformers, and on `shared`."""

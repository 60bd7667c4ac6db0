"""How commands use a model that another process of the same user holds. docs/loaded.md describes it.

A command looks through `records` with `finding`, and gets the stand-ins of `client`. None of these imports MLX.
A server's side is `hosting`, which lists it and opens its `listener`; `keep_alive` is a server that has nothing else.
"""

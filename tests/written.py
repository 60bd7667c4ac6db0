"""Replies for the Markdown of the page and of the terminal, which have the same rules."""

# Each is shown as it was written.
VERBATIM = [
    *("2*3*4", "2**3**4", "(a+b)*(c+d)*e", "α*β*γ", "f(*args) is 2*x", "x *y*z", "a~~b~~c"),  # noqa: RUF001
    *("*.py,*.js", "**/tests/**", "src/*/lib/*", ".*foo.*", "COUNT(*) and SUM(*)", '"*" or "*"', "/*note*/"),
    *("__init__.py", 'if __name__ == "__main__"', "_private and class_", "fill ___ in ___"),
    *(r"C:\Users\me\.config", r"\\server\share\_old\*.txt", r"\d+\.\d+", r"s/\(a\)/\1/", r"see \[1\]", "make \\\nall"),
    *("[1]: http://127.0.0.1:9/a%20b", '[note]: notes.txt "A title"', "[^1]: A footnote", "handlers[0](event)"),
    *("&amp; &lt; &#65;", "List<T>", "<std::vector>", "<me@example.org>", ">>> 1 + 1", ">= 5", "a\n==="),
    *("42.", "2024. A year", "-", "$5 and $10", "$5-$10", "$HOME/$USER", "${a}${b}", r"$\nonesuch{x}$", "$$ $$"),
    *("a   b", "  if x:\n      y = 1\n z"),
]

# Each has markup, and its words are all shown.
MARKED_UP = [
    "| a | b |\n|-|-|\n| one | two | three | four |",
    "> | a |\n> |-|\n> | `left|right` |",
    "```python title=main\npass\n```",
    "- " * 60 + "deep",
    "> " * 120 + "deep",
    "[](http://127.0.0.1:9/empty)",
]

# With what is emphasized in each.
EMPHASIZED = {
    "a **bold** and *slanted* word": ["bold", "slanted"],
    "(**2*3*4**), **.gitignore**/**b**": ["2*3*4", ".gitignore", "b"],
    "**N**ational": ["N"],
    "这是**重点**内容": ["重点"],
    "**Note:** ~~old~~": ["Note:", "old"],
}

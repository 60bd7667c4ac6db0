"""`python convert.py ...` is `mlx-dgemma convert ...`."""

from mlx_dgemma.cli.convert import convert

if __name__ == "__main__":
    convert()

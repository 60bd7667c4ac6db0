"""Shell completion, as docs/cli.md sets it up."""

from click.testing import CliRunner

from mlx_dgemma.cli import main


def test_the_shell_completes_commands_flags_and_choices():
    def completions(line):
        words = {"COMP_WORDS": f"mlx-dgemma {line}", "COMP_CWORD": str(len(line.split()))}
        result = CliRunner().invoke(main, prog_name="mlx-dgemma", env={"_MLX_DGEMMA_COMPLETE": "bash_complete"} | words)
        return result.stdout.split()

    assert completions("ed") == ["plain,edit"]
    assert completions("generate hi --pro")[:2] == ["plain,--prompt", "plain,--prompts"]
    assert completions("chat --decoding c") == ["plain,causal"]

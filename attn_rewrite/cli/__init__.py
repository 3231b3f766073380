"""The `attn-rewrite` command."""

from collections.abc import Sequence

from attn_rewrite.cli.arguments import parser
from attn_rewrite.cli.console import Exit, complain


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        from attn_rewrite.cli.command import run  # only now, since torch takes seconds to import

        return run(arguments)
    except KeyboardInterrupt:
        complain("interrupted")
        return Exit.INTERRUPTED

import sys

from attn_rewrite.cli import main

sys.exit(main())

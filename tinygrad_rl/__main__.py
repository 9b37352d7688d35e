"""``python -m tinygrad_rl`` is the ``tinygrad-rl`` command."""

import sys

from tinygrad_rl.cli import main

if __name__ == "__main__":
    sys.exit(main())

"""`python -m greenroom` is the `greenroom` command."""

import sys

from greenroom.cli.main import main

sys.exit(main())

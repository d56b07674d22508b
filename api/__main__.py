"""`python -m tercet`."""

import sys

from .cli import main

sys.exit(main())

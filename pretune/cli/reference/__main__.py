"""`python -m pretune.cli.reference > docs/reference.md` rewrites that page, and a test keeps it current."""

import sys

from pretune.cli.reference.page import reference_page

sys.stdout.buffer.write(reference_page().encode())

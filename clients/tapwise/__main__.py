"""`python -m tapwise`."""

from tapwise.cli import main

main()

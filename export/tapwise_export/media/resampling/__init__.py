"""Every resize of a picture, a volume or a result: tap tables, and what applies them.

The tables are arguments, so a new size compiles nothing. `host` runs them on the CPU, and `device` on a card.
"""

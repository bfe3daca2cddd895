"""What runs inside a measuring process: a module for each library and kind of work.

Those that ``aion bench`` runs too are in `aion_actors.bench`.
"""

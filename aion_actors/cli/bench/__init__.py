"""``aion bench``, which measures this installation or a class of the user's."""

"""HVI-CIDNet: low-light enhancement in a colour space that folds black to a point."""

"""Enhancement stages that return an image: HVI-CIDNet and the reduced LHD."""

"""GDEIM-SF: HGNetV2, a gather-and-distribute neck, and the D-FINE decoder."""

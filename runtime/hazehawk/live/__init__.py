"""Live cameras: the newest frame wins, and blindness is reported."""

"""Speed, accuracy and peers."""

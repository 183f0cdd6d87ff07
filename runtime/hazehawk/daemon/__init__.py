"""`hazehawk serve`: live cameras in; records, a recording and a live page out."""

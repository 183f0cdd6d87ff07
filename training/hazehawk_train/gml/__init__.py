"""YOLO-GML: YOLO11 with edge enhancement, edge fusion and a shared head."""

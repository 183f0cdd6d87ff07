image_width: 480
image_height: 270
camera_matrix: {rows: 3, cols: 3, data: [500, 0, 239.5, 0, 500, 134.5, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [-0.1, 0.02, 0, 0, 0]}

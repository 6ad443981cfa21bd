input: { fit: resize, mean: 0.5, std: 0.25 }
output: { kind: classes }

# The rest is the model's own processing. Digits need no 224 × 224 pixels, and a smaller size trains sooner.
input: { fit: resize, size: 56 }

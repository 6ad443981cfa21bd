"""Float32 convolutions for the CPU, channels last. Each of the three products of a layer is one primitive."""

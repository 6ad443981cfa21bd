"""The HTTP application: routes, and the wire formats of the Open Inference Protocol."""

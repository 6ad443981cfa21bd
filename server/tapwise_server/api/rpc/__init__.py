"""The Open Inference Protocol over gRPC. Each call is translated, and takes the same way as one over HTTP."""

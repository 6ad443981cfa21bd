"""Photos and volumes in; masks, depth maps and images out. It runs on the host, and compiles nothing."""

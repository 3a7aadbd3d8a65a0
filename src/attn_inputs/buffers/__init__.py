"""The staging ring, the fixed device buffers and their padding."""

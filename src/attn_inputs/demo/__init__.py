"""`attn-inputs demo`. Its scheduler is an example to read and copy, not API."""

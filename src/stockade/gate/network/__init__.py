"""The egress proxy: the host's end of every connection that a sandbox makes."""

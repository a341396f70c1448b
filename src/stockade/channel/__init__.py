"""The host's end of the one byte stream to a guest. It believes nothing that the guest sends."""

"""The routes that the E2B SDKs call."""

"""`stockade serve`: sandboxes over HTTP, in the form that the E2B SDKs expect, and a console for people."""

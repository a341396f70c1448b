"""Sandboxes made of Linux namespaces, forked from a loaded process: no daemon, no root, no image."""

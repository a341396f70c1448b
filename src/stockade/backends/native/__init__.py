"""Sandboxes made of Linux namespaces, forked from a template: no daemon, no root, no image."""

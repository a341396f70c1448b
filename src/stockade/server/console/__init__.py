"""The console: static pages, and the JSON routes that they and `stockade approvals` call."""

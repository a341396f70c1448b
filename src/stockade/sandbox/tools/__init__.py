"""Tools that an agent calls by name: MCP servers inside the sandbox, and servers, APIs and functions outside it."""

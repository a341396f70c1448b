"""Stockade as an MCP server: `stockade mcp`.

clients.py     each client's sandbox and calls; it needs no MCP SDK
server.py      the MCP handlers, approvals as elicitation, and the stdio transport
http.py        the HTTP transport
unattended.py  what runs where the client cannot ask a person
"""

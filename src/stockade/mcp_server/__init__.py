"""Stockade as an MCP server: `stockade mcp`.

stdio.py, http.py   the transports, which say who is a client
offer.py            what the operator has chosen
server.py           the MCP handlers
clients.py          each client's sandbox
calls.py            one tool call, and the questions that it raises
approval.py         those questions as elicitation
"""

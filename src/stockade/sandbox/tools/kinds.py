"""Makes the server that a config describes. Importing this imports the MCP SDK."""

from stockade.sandbox.session import Session
from stockade.sandbox.tools.config import ServerConfig
from stockade.sandbox.tools.functions import FunctionServer
from stockade.sandbox.tools.http_api import ApiServer
from stockade.sandbox.tools.mcp_client import McpServer
from stockade.sandbox.tools.model import Server


def make(session: Session, config: ServerConfig) -> Server:
    if config.kind == "function_tool":
        return FunctionServer(config)
    if config.kind == "api":
        return ApiServer(config, session.policy.max_output)
    return McpServer(session, config)

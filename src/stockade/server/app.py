"""Puts the web application together."""

from fastapi import FastAPI, Request, Response

from stockade import __version__
from stockade.errors import StockadeError
from stockade.server import extensions
from stockade.server.problems import Problem, problem_for
from stockade.server.service import Service


def create_app(service: Service) -> FastAPI:
    # FastAPI's own pages of documentation load their scripts from elsewhere.
    app = FastAPI(title="Stockade", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.service = service

    async def refuse(request: Request, error: Exception) -> Response:
        assert isinstance(error, Problem | StockadeError)
        return problem_for(error).response()

    app.add_exception_handler(Problem, refuse)
    app.add_exception_handler(StockadeError, refuse)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    extensions.install(app, service)
    return app

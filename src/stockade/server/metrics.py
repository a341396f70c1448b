"""Prometheus metrics. Any key may read them, so no label names a key or a sandbox, or comes from a request."""

import time
from collections.abc import Callable
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import choose_encoder
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stockade.errors import CloseReason
from stockade.server.api import access
from stockade.server.console.sessions import PREFIX
from stockade.server.hosted import Hosted
from stockade.server.problems import Problem
from stockade.server.service import Service

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class _Metrics:
    def __init__(self, service: Service, waiting: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        registry, running = service.registry, service.registry.awake
        gauge = partial(Gauge, namespace="stockade", registry=self.registry)
        counter = partial(Counter, namespace="stockade", registry=self.registry)
        histogram = partial(Histogram, namespace="stockade", registry=self.registry, buckets=_BUCKETS)
        gauge("sandboxes", "Sandboxes that are running.").set_function(lambda: len(running()))
        gauge("sandboxes_quota", "The most that may run at once.").set_function(lambda: registry.config.quota.sandboxes)
        reserved = gauge("memory_reserved_bytes", "The sum of the running sandboxes' memory limits.")
        reserved.set_function(lambda: sum(each.limits.memory for each in running()))
        gauge("memory_quota_bytes", "The most that this sum may be.").set_function(lambda: registry.config.quota.memory)
        paused = gauge("sandboxes_paused", "Sandboxes that are paused.")
        paused.set_function(lambda: sum(each.state == "paused" for each in service.store.sandboxes))
        gauge("approvals_waiting", "Requests that wait for an operator.").set_function(waiting)
        self._created = counter("sandboxes_created", "Sandboxes that started.", ["template"])
        self._ended = counter("sandboxes_ended", "Sandboxes that ended.", ["reason"])
        self._refused = counter("refusals", "Requests that the API refused.", ["reason"])
        self._requests = counter("http_requests", "Requests that were answered.", ["method", "route", "status"])
        self._starts = histogram("sandbox_start_seconds", "The time that a sandbox took to start.", ["template"])
        self._answers = histogram("http_response_seconds", "The time until an answer's headers.", ["route"])
        for name in registry.config.templates:
            self._created.labels(name)  # a series that appears at 1 hides that first rise from rate()

    def created(self, hosted: Hosted, seconds: float) -> None:
        self._created.labels(hosted.template.name).inc()
        self._starts.labels(hosted.template.name).observe(seconds)

    def ended(self, reason: CloseReason) -> None:
        self._ended.labels(reason).inc()

    def refused(self, problem: Problem) -> None:
        self._refused.labels(problem.reason).inc()

    def answered(self, scope: Scope, status: int, seconds: float) -> None:
        route = PREFIX if scope["path"].startswith(PREFIX) else getattr(scope.get("route"), "path", "other")
        self._requests.labels(scope["method"] if scope["method"] in _METHODS else "other", route, status).inc()
        self._answers.labels(route).observe(seconds)


class _Counting:
    """Stops its clock at the headers, since a stream lasts as long as the code that feeds it."""

    def __init__(self, app: ASGIApp, metrics: _Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, is_counted = time.perf_counter(), scope["type"] != "http"

        def count(status: int) -> None:
            nonlocal is_counted
            if not is_counted:
                is_counted = True
                self._metrics.answered(scope, status, time.perf_counter() - began)

        async def send_counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                count(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, send_counted)
        except Exception:
            count(500)
            raise


def install(app: FastAPI, service: Service, waiting: Callable[[], int]) -> None:
    metrics = _Metrics(service, waiting)
    service.registry.observers.append(metrics)
    app.add_middleware(_Counting, metrics=metrics)

    @app.get("/metrics", response_class=PlainTextResponse, summary="Prometheus metrics")
    async def scrape(request: Request) -> Response:
        """Takes any API key, in `X-API-Key` or as a bearer token."""
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        secret = bearer.strip() if scheme.lower() == "bearer" else request.headers.get("x-api-key")
        if access.key_in(request, secret) is None:
            raise Problem(401, "/metrics needs an API key, in X-API-Key or as `Authorization: Bearer KEY`.")
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), headers={"Content-Type": content_type})

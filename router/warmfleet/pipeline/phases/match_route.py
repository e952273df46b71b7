"""Phase 1: find the request's row in the route table."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Never

from warmfleet.pipeline.closed_routes import CLOSED_ROUTES
from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.route_table import InferenceRoute, LocalRoute, PassThroughRoute, Route
from warmfleet.protocol.errors import LocalReplyError


class RouteMatcher:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._routes = [(re.compile(route.path, re.ASCII).fullmatch, route) for route in routes]

    def match_route(self, context: RequestContext, method: str) -> Route:
        """If no row matches, returns a route that raises 404 or 405, after authentication."""
        path, allowed_methods = context.raw_path.partition("?")[0], []
        for match_path, route in self._routes:
            if not (match := match_path(path)):
                continue
            if isinstance(route, InferenceRoute):
                context.spec = route.api.spec
            elif isinstance(route, PassThroughRoute):
                context.spec = route.response_spec or route.api.spec
            if route.path == path:  # A path with parameters would be an unbounded label.
                context.route_label = path
            if route.method == method:
                context.path_parameters = match.groupdict("")
                return route
            allowed_methods.append(route.method)
        return LocalRoute("", path, partial(_reject_request, path, ", ".join(allowed_methods)))


async def _reject_request(path: str, allowed_methods: str, *_: object) -> Never:
    if reason := CLOSED_ROUTES.get(path):
        raise LocalReplyError(404, f"vLLM's route {path} is closed in this router: {reason}.")
    if not allowed_methods:
        raise LocalReplyError(404, f"There is no such route: {path[:200]}")
    error = LocalReplyError(405, f"This route takes {allowed_methods}.")
    error.headers["Allow"] = allowed_methods
    raise error

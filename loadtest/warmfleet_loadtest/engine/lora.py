"""A replica's LoRA adapters, and vLLM's routes that load and unload them. No file is read."""

import msgspec
from aiohttp import web

from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.request_params import EngineRequestError


class _UnloadRequest(msgspec.Struct):
    lora_name: str


class _LoadRequest(_UnloadRequest):
    lora_path: str
    load_inplace: bool = False


class AdapterRegistry:
    def __init__(self, config: EngineConfig) -> None:
        self.paths = {name: name for name in config.adapters}
        """By the adapter's name."""
        self._config = config

    def build_routes(self) -> list[web.RouteDef]:
        routes = [
            web.post("/v1/load_lora_adapter", self._load_adapter),
            web.post("/v1/unload_lora_adapter", self._unload_adapter),
        ]
        return routes if self._config.allow_runtime_lora_updating else []

    async def _load_adapter(self, request: web.Request) -> web.Response:
        params = await _decode_body(request, _LoadRequest)
        name = params.lora_name
        if not (name and params.lora_path):
            raise EngineRequestError("lora_name and lora_path must not be empty.")
        if name in self._config.served_names:
            raise EngineRequestError(f"lora_name {name!a} is a name of the base model.")
        if name in self.paths and not params.load_inplace:
            raise EngineRequestError(f"Adapter {name!a} is loaded, and load_inplace is not set.")
        if not self._config.enable_lora:
            raise EngineRequestError("LoRA needs --enable-lora.", status=500)
        self.paths[name] = params.lora_path
        return web.Response(text=f"Loaded {name!a}.")

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        name = (await _decode_body(request, _UnloadRequest)).lora_name
        if self.paths.pop(name, None) is None:
            raise EngineRequestError(
                f"Adapter {name!a} is not loaded.", status=404 if name else 400
            )
        return web.Response(text=f"Unloaded {name!a}.")


async def _decode_body[Body](request: web.Request, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except ValueError as error:
        raise EngineRequestError(str(error)) from None

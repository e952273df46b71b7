# The router, the operator and the simulated engine. vLLM itself runs from its own official image.
FROM python:3.14-slim AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/warmfleet \
    && /opt/warmfleet/bin/pip install --no-cache-dir --constraint constraints.txt ".[otel,picker,similar]"

FROM python:3.14-slim
COPY --from=build /opt/warmfleet /opt/warmfleet
ENV PATH=/opt/warmfleet/bin:/usr/local/bin:/usr/bin:/bin HOME=/tmp PYTHONUNBUFFERED=1
# A number, so that Kubernetes can check runAsNonRoot.
USER 65532:65532
EXPOSE 8000 9090
ENTRYPOINT ["warmfleet"]
CMD ["--help"]

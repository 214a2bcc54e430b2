FROM python:3.12-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY broker_config broker_config
COPY reach_mq reach_mq
COPY workers workers
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir ".[redis,postgres,server,mcp,a2a]"

FROM python:3.12-slim
RUN useradd --create-home --uid 10001 reach
COPY --from=build /opt/venv /opt/venv
WORKDIR /app
COPY workers workers
ENV PATH=/opt/venv/bin:$PATH PYTHONPATH=/app PYTHONUNBUFFERED=1
USER 10001
CMD ["reach", "--help"]

FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/koordui \
    && /opt/koordui/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM python:3.11-slim
COPY --from=build /opt/koordui /opt/koordui
# OpenShift runs the image as a user of its own choice, in group 0.
RUN useradd --uid 10001 --user-group --home-dir /data koordui \
    && install -d -m 770 -o koordui -g 0 /data
ENV PATH=/opt/koordui/bin:$PATH \
    HOME=/data \
    PYTHONUNBUFFERED=1 \
    KOORDUI_DATA_DIR=/data \
    KOORDUI_LOG_FORMAT=json
USER 10001:10001
WORKDIR /
EXPOSE 8000
CMD ["koordui", "run", "web", "--listen", "*:8000"]

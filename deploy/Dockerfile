# From the repository's root: docker build -f deploy/Dockerfile -t ticktrim:0.1.0 .
FROM python:3.12-slim AS build
COPY . /source
# No extras, so no torch: serving and re-pruning do without it.
RUN python -m venv /opt/ticktrim && /opt/ticktrim/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends libnghttp2-14 && rm -rf /var/lib/apt/lists
RUN useradd --uid 10001 --no-create-home ticktrim \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/ticktrim /var/cache/ticktrim
COPY --from=build /opt/ticktrim /opt/ticktrim
# State goes to /var/lib/ticktrim, where `ticktrim pin` finds it, and compiled kernels to /var/cache/ticktrim.
ENV PATH=/opt/ticktrim/bin:$PATH \
    XDG_STATE_HOME=/var/lib \
    NUMBA_CACHE_DIR=/var/cache/ticktrim
USER 10001:10001
EXPOSE 50051 9464
ENTRYPOINT ["ticktrim"]
CMD ["--help"]

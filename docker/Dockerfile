# From the repository's root: docker build -f docker/Dockerfile -t nccl-tuner .
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY tuner/nccl_tuner tuner/nccl_tuner
COPY simulators simulators
COPY service service
# There is no compiler, so the NCCL plugin is left out. A training image gets it from nccl-tuner-job.
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir --constraint requirements.lock '.[postgres]'

FROM python:3.11-slim-bookworm
COPY --from=build /opt/venv /opt/venv
RUN useradd --uid 10001 --no-create-home tuner && install -d -o tuner -m 700 /data
ENV PATH=/opt/venv/bin:$PATH MPLCONFIGDIR=/tmp/matplotlib TUNER_DB=/data/tuner.db TUNER_HOST=0.0.0.0 TUNER_PORT=8000
USER 10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['TUNER_PORT'])); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["nccl-tuner"]
CMD ["serve"]

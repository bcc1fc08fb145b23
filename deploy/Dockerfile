# From the repository's root:  docker build -f deploy/Dockerfile -t ft-train .
# torch's wheels bring their CUDA libraries, and the container runtime brings the driver.
ARG BASE=python:3.12
FROM ${BASE}

ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir "${TORCH}"

COPY pyproject.toml README.md LICENSE /opt/ft-supervisor/
COPY supervisor /opt/ft-supervisor/supervisor
COPY worker /opt/ft-supervisor/worker
RUN pip install --no-cache-dir "/opt/ft-supervisor[nvrx]"

# Put your own script here.
COPY examples/level3_run.py /app/train.py

RUN useradd --create-home --uid 1000 trainer && install --directory --owner trainer /data
USER 1000
WORKDIR /data

# The launcher is fit to be PID 1: it hears signals and reaps orphans. A shell in front of it would do neither.
ENTRYPOINT ["ft_launcher"]
CMD ["--nproc-per-node", "auto", "/app/train.py"]

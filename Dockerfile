FROM python:3.12-slim-bookworm AS cpu

COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && useradd --create-home --uid 10001 ovbatch \
    && install --directory --owner ovbatch /storage /models

ENV OVBATCH_STORAGE_URL=/storage \
    OVBATCH_MODEL_CACHE=/models/prepared \
    HF_HOME=/models/downloads
USER ovbatch
WORKDIR /home/ovbatch
CMD ["ovbatch", "--help"]


FROM cpu AS gpu

USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends intel-opencl-icd ocl-icd-libopencl1 \
    && rm -r /var/lib/apt/lists/*
USER ovbatch


# The default target.
FROM cpu

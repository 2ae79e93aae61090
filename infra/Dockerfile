FROM python:3.11-slim AS build
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

# The default build of torch would bring gigabytes of CUDA libraries.
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt .
RUN pip install -c constraints.txt --no-deps --index-url "$TORCH_CPU_INDEX" torch
COPY . .
RUN pip install -c constraints.txt ".[avro,s3]"

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home slatewise && install -d -o slatewise /data
COPY --from=build /opt/venv /opt/venv
WORKDIR /home/slatewise
COPY infra/demo_producer.py infra/
# The installed package is read-only, so compiled kernels are kept with the data.
ENV PATH=/opt/venv/bin:$PATH SLATEWISE_DATA_DIR=/data NUMBA_CACHE_DIR=/data/compiled PYTHONUNBUFFERED=1
USER 10001
CMD ["slatewise", "worker"]
